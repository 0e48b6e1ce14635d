# A yolo-postopt recipe. Use it with: yolo predict model=MODEL source=SOURCE postprocess=THIS_FILE
version: 1

# How images are resized and padded, and how the network's output is read. Thresholds depend on these.
input:
  imgsz: 192
  channels: 3
  multi_label: true
  nms_free: false
  predict_iou: 0.5
  export_imgsz: [192, 192]
  size_reference: 192
  pad: 0

# These run in order on the candidate boxes of each image.
steps:
  # Remove a box if a higher-scoring box of its class overlaps it by more than iou.
  - nms: {iou: 0.95, overlap: iou}
  # A small network gives each box a calibrated score and corrects its edges. Do not edit.
  - refine:
      prior: 1
      class_terms:
        melon: [-0.343, 0.239, -0.013, 0.051, -0.001, 0.197, 0.086, 0.04, -0.059, 0.149]
        pumpkin: [0.015, 0.148, 0.04, 0.045, -0.024, 0.176, 0.089, 0.076, -0.006, 0.177]
        apple: [-0.011, 0.104, -0.034, -0.003, -0.011, 0.14, 0.007, 0.036, -0.033, 0.185]
        default: [-0.09, 0.123, -0.001, 0.024, -0.009, 0.128, 0.046, 0.038, -0.025, 0.128]
      scale_range: [-0.969, 0.015]
      weights: tSmMLq8dOa3VFo0hChcpLKkiQw4rsIokPaevsIMrm6wjKWU0fy3GNNYjLDU3tN0wOyLpLfsrtqeboeSqYqjSl24kri18HK0lmhd1HUihWTJTIcIZULCEnTegdKp+LF6s2y+jNS+hpKu5o/gw77CxmBQmVC2gJWKtcaAWsIExU5sBLUQl7xXqGJSMjR1/GgOlSxtxn5EuGiLZqE0l0yVFLBOfaSo+I/UmUyibLcywZyV9nEIo3C+RMeidpij7o6KK/CzyrzgkXTLCGLiat5DQMAMhriAGp2UkQqwTpVspLbU7Jbqsshsar9MrTC4LNBSBsCSKLYgw5aqEHkGqCCwQnpQuE5c8gecxvh0fpHqeQzQ1Ha6bFLCOpJum8StIIRq0XZcwq3OsXaUGLJkqAjJ9KAwpaCgMMU6sPyN+rEQtLp9cKDolKZ/PMYodT6EBoA8z4xyJnXqhIaSLp0griZ4GsqGqjykVrGOo3aW0rVczhxxuKUknEixoKHkkSa2mlcSbfay6sHEeNDIJmXAmBh8IsM4gGhdIrXkq5h5psZMo2J1onPoyATAZMAauuyn7NAasqZy3rgix5DO7GzCoC6wxHGErDivbF24uhhYQoTmekKs0GtOdv7GspPwmVK8dIqmtKSGGnmCpYbFELSut8zL1JuMlbaDtKO6lPCDhqLMu6aA+MgkwB6LfMW0aIJgVmhW0oR12oAAh/J8Jq62mFC/+NaygRK59qPeorS4kqOMwLi+oHfYnOjHEsUaeHiyFtPKgdCR/L20ouKV3kcYkVxspK4Ik4A7VsXopSybpLPUwRbSwLEwu6zDipu8q5zDjooifCaPAKF0wjy3KHUExCCiLCmmcJhw1JDsaYBHTJnwVPSwJJnML/ScBK2eqqygEMcqlNqWBJkkxv6C9qAUtO7B0KtelfaoYLDcpkiP/MdgkRRioKQOydSWBpH4ZhiSOIs4qI5UQnPovuiWyq4EmuxnPqNWrL7AaKuEjBCxgM6elHCcVJdUr+Cl3Lt4mk6SLqVIhIzmTMyojcbAhFHKmlp5psheWYCC5NrSinzDQtwsouy0uMV44P659Nwg2ATdxtTc3LhjsNls49Dm3oO61B6kjoYiuSCtkgTCpf5Frn4QMa6zqEisY5a8jodifb7DUIbWq06EbKxSZJS9sr8EsoK0eqQUivCVWoAKwUiUqIWGpAJWWMXgocZmkph0VQaiPoZmvkpueHhgttqgWLA+2NKyKKa8mAC3qsOCsOSq5q/Ss5Ci+IA8uySwYMKkkWrCmsuueyzFqL04hyR3zmoAeb5Bjrc8W3By1LWggTh0+rcMoCbTuKiQpuqnBLxQuDjHjK5KpaKLSL2cyJiw9HvKh5iiBEuYo5ylBoQqeTZ3fIGShF6raHoUj5bKWGDWdbyGkL3yyN5jsNPAnCjJGoZAzCi2XnFWgiCj4LM20ExmOLFUfTJ94rIet9x/RquiZngjRIhqx1pQ/GP6jtp19HA+zjCHLKXoVc7LSKDQyZavILjkpcqzBoVckDqcIsVua9p5ZqTyMjiOXrW+ai6E6G/Cblh//Mi0d7BydqYahFqWAJ8+ho7RSqsex2KYRLVwkXK1TKkwk8ikDq8UniSWyIwkncTBhoOyusaP0HYeoEx68nNAh1LKTlSiA2DFjIBOlabHFJS42r6/PsFws+yr1peUqpKpCI6krpKm1rB0pwCUorDWsM5MsoW8qFprqKLoXPpsvmBSuXSCEmnmig6AcqF2tpaD4MHevQKw7oAcuyiiXrKmx96z6KiCndygpIaglwKsesTGgOyoqsH2eHa6uFIMN9hbgLg8XtJvJLEEchChzKawfJ6k2r4cwlqR/rj2n0a5arK4r/iRsqVymfqnmIq4stLA5HGgpNaa7m1eu9xt1n3wgi7C2oEuchilMne0pKCyeEv4zP7A2rBapsKSdKvOseqPzM10lBqdFonAYK6R+JsWsaxJJktKyjBx/LG+e2h3uJKCsyJYnJuApMx4EHh0pBqm/qJUwgLRcKaMx0CH1MbKnbjGCpbkxJSq4LBmmmKjZqicLeKJBJb+m2Kp6mBqG5KKXpSagQqaWMPaauStWo2imqymhpsI0th1MKcqrOqzfKW4qVaEWIJUmri8HnIQrQ6pUoIUxAABtMpKqAAB5MGmCzZQfKsU02ysAgBotHCZoLr4mAABGqjErn6plMUc12IDiMQCAAIAAAACALCkAgMcuPSeKLgAANiowGQAAEinsGyaSDiqJLZsoAICxITslwSoyHgCAXae2KUgpxiwiMlcG0S0AAAAAAIAAALAqAICjKRwrcCEAAJKjziIAgNQYmRIvkJAZOR6LGQCAB5y4HucbpZYAAL8amhhAHrIfkx0AAKIkAIAAgACAAICVFgAAxwddHLecAIBHrIItAAAtqMyd3Rp/qxaskyAAAEumnal+pjehAABjMqWn2rL6qsiwdYNxsQAAAIAAgAAAZacAgB+isqY2GwAA/pZYCwAAjRYlkb0QYpbMGjUXAIA3l/iWuBb3kwCA7xedGaGdzRbaFxaAeZ8AAAAAAIAAAKSEAIDZDomVLSIAAAukuyYAAKyRXxnzDhUfehPkHACAgw72H1IZTwYAgLoiFR2kJsAc95ofAG0lAIAAgAAAAAAaGQAA/ZqgHUYeAACmkCYgAIAMGGMPm426HGYZtxoAgPEcQx9eF52QAIDfDfYMFCVgHHYbAgB4IgAAAIAAAACAvhgAADIZ/BySrAAANa44NQAAz6D8l/wXwKHNr+qnAAA9qnOpZakupgCAGzIfHaus+qnysLkN0bMAgACAAIABgKGdAAAAqWog7BgAgHKi0iMAAC2c5w+kikOafYgiGwCAzplXFXKIapYAAAgjhJQPHFeg1aA5AFwkAIAAAACAAADSlgAAQoj7iqEgAIC4ii+hAIBJIK8P+o7GiPQkDBwAAEuLLxQcGXKUAABFF6AZopyJHxuNAoBBnwCAAIAAgACAjQcAAPINEhHQKAAAnDCtrAAAzSvGDggVmyfZMRYoAABKLDikLSqpJwCA4a6JJ+WoqSzsNQqAqS4AgAAAAAAAAK0lAICkKpkVbiMAAE+p4CkAgGCW7xazhYchN5RdIACA+KCmIhEb8p0AAJclZiCHJqAfIyCTgPUoAAAAAAAAAAByHQCAw524INepAIBKLRasAIBvo/GAvxmnqRQs/KYAABAkWakOqBIiAICLHWqoxa0ro/EmZoAnrgCAAIAAgACAdqgAAEWEzahfrQCAoJf/NACAaa1PEJyRcx1BsW6ncoDuJiQo8aqoHD2AajPvpNcvybAzrieIZjMAgAGAAIAiglagAIBgqeGkEywAgHisYzAAAOKoPBo8mHwo16hCKQCAN6eTKZuXTaIAAN8sMCbZLBOYiSJIA38vAAAAAACAAAAcJgCATaJ7KpuqAICKMMGtAIAen38YZQxrLK8keKYAgAQtSipJoCsnAICRskiemzCDomc1hgZxNgCAAAAAAAAAcSkAANOmzSpHMOiBUiCeKQCALiVejLgbCaiqMCwoAIAWnVul2yi2FwAAqDB3lVqoiCmtrG2KVLAAgAAAAIAAANmkAAD8KOKl0DCEgpAs4aEAgD4xMx5oFKksTDVGKwAA7SRLKRwwzyIAgMKrGC59KrQzQDexAcIvAIAAgAAAAoBdKwAA/SyBLBAsIIChrNQwAADaIUcerJRYK4gp8SgAAIOfJywvJ02WAIC4LkYoJDE7JnMs4IXTLgCAAIAAgAKAXygAAM6gzijMLLSBySvPpAAAfS39ILicayyjMa0sAIBbJyAroi+FIgAAlKtdK9MwnDJsMzGNbTAAgAAAAIAAADQrAABGLFMs+y4AAOMuPacAAPIspI6OkmgnpzH/KAAADCpjJLYreyQAAGWrVCgung4uMDICAHwuAAAAgAAAAABGJgCAqStWJG40PgPopGsoAACsL6UeMpujLTksCC8AgFUqgCwFMM4fAAAwpdAuPi4WLeI0BYxaMAAAAIAAgAAABywAAJsr7SwVsAGAibCNKgCAm64pnXseGqz5riepAICfrJepb61yoQCANDRlqbmyd7CHtFCNerQAAAOAAIAEgFupAIAnrCCqKigCgKkwOK0AgLImMiA2mlkgGDJ4ngAAXSymoZ6fLikAgM2tyqHaqhMmfzRwhV8tAAAAAACAAACYHQAA/CbNlemhAIA6p3AmAACPnuOXYBgcpk6hvqAAgFSlTKQoopuhAABxKF+lfqmkntalkwGgqQCAAAAAAACAy6EAAIaksaSYLBQAry4kqQAAVi1AHAOVriFaMvolAIASKtckySqzJAAAuqdDJG+h0C9LMhSG+S0AgAAAAIAAgFcgAACYK4QffjIAAFcvYCgAAMsvXxb5lgwsezLiLACANytuKjouzCEAAOufFixcIC8xYjTVhIo0AIAAgACAAIAPKgAAIS29Km8xBgCIMIivAABBML0P1hSBJsI1HCoAgHEsM6h7LVIpAIDCrc4oJ7F4MBQ264sJMQAAAIAAAAAANiUAgEIufZ/wpAAADaTrIwCARqHIDH+PlZy5pWCeAIADnZoYvqCVmgAAwyNEnjWgG6NopQCABB4AgAAAAIAAADedAABcoDSZ568CgFus4DAAgFas4Bk9lSAkJ68oqAaA6qdxKJmr8RcAgBkwE5GxMyquRyk6jCUvAIAAgACAk4AImwCANqwUJPkgAICrp9YwAIC6KhiUFxqKJGck8BYAALWpT6DbKPCjAACVKkAnEShlLZmrIQVdtACAAIAAgACAECUAADmapyRwHgAAF53bIQCAhxdsgmcNXA3NkVEUAABnl6oQcxnRkACAKyBbFn8fsRvXngKAMR4AgAAAAIAAgI+XAIAmEzqNiKk+iEMifC4AgJ8lqRoQGdsf6i/RpTWA36UMILgiBJwFgI0t+p0EKtcpNTUfjfQtAIA7gACAw4I5IACAMqSSHXS2LpnwrlqYpZYnkfGZOJXUCLqGAAAAAAAAAACjsSKzX7K9iJIUCxmRFosxejNXNN4oQCZzpskqQAAHgACAAAAAAAAAAACAsx2r06+pD8KRdRPcmIKfCx4aGVqMUoPfgSYQmBslnauY/g4xDACIlwrMr4sq8qMkkEIOopM7HmK2L7PrtPyRQYNJHCmajrAYKjqpr5PZkemGGpRGkXAGAIAAAAAAAAAAAHWvjauTrDOORg8wEycRu6zGLJgpEpwhlcqTMh3HstAICq5/lPaQ7hDrl7ionKcGpjGKUQjVDtEMiAh0gQCAAAAAAAAAAABpNLgsUzEaJvIjVKQPJyGw/Sgmp+4U6w+6joULSbEwNUEyq6EoloiewSbztPKoiLFbkfGSSxcxmhC5bLJmspcXPxt1GiUl5AHggbSLMgGEADeAQoAMuCAuLizQoj2aDpkrJAAABQAAgAAAAAAAAAAALIB+AgOAAAAAAAAAAABsiF8GpQAAAAAAAAAAADEETYAAgAAAAAAAAAAAyK12KHGmJxW2E8qOuhkQgAmAAAAAAAAAAAAAAPuwSKmtr1aNPY7zDgSSX62iLBOiEBjrFEuUVBvWHl6mXzdMJWMksaGGK9M9dD0=
  # Where boxes of two classes overlap by more than iou, remove the lower one, or scale it by demote.
  - inter_class_nms: {iou: 0.8, demote: 0.6, winner_floor: 0.01}

# After the steps, a box is reported if its score is above this threshold.
conf: 0.3969

# Thresholds that replace conf for single classes. Lower finds more objects and more false positives.
class_conf: {melon: 0.4347, pumpkin: 0.3639, apple: 0.4066}

# The classes of the model that the recipe was tuned for. A model with other classes is rejected.
names: [melon, pumpkin, apple]

# What the recipe was tuned on and for, and what to expect of it. Only `yolo-postopt check` tests these.
origin:
  weights: body=69b57bd0 box=8020aae1 class=8b57e4f2
  data: e492b8eda4881a79fe44a329a73346f1
  images: 40
  verdict: gain
  objective: balanced
  expected:
    objective: [0.7566, 0.01473]
    map: [0.6243, 0.01688]
    map50: [0.9154, 0.01408]
    f1: [0.889, 0.01547]
    precision: [0.9202, 0.01212]
    recall: [0.849, 0.01979]
    image_precision: [1.0, 0.0]
    image_recall: [1.0, 0.0]
  expected_classes:
    melon:
      groups: 36.29
      recall: [0.8515, 156.8]
      precision: [0.8744, 168.9]
      f1_gain: [0.02533, 0.01302]
    pumpkin:
      groups: 34.79
      recall: [0.8396, 120.1]
      precision: [0.9519, 89.68]
      f1_gain: [0.02762, 0.01231]
    apple:
      groups: 28.74
      recall: [0.8627, 71.31]
      precision: [0.967, 41.21]
      f1_gain: [0.009353, 0.006618]
  output:
    images: 40
    overall:
      boxes_per_image: [12.525, 3.2403, 40]
      empty_fraction: [0.0, 0.0, 40]
      score: [0.9029, 0.0426, 40]
      box_size: [-2.0192, 0.0464, 40]
      brightness: [4.6508, 0.0923, 40]
      contrast: [3.6129, 0.1272, 40]
      sharpness: [-1.6391, 0.0908, 40]
    classes:
      melon:
        boxes_per_image: [5.55, 1.9615, 40]
        score: [0.8862, 0.0558, 40]
      pumpkin:
        boxes_per_image: [4.7, 1.99, 40]
        score: [0.9025, 0.0756, 40]
      apple:
        boxes_per_image: [2.275, 1.4316, 40]
        score: [0.9379, 0.0542, 38]
