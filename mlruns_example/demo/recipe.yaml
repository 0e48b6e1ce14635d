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
      prior: 2
      class_terms:
        melon: [-0.628, 0.746, -0.153, -0.231, 0.213, 0.57, 0.246, 0.11, -0.126, 0.238]
        pumpkin: [0.229, 0.41, 0.381, 0.278, -0.328, 0.321, 0.234, 0.116, -0.006, 0.293]
        apple: [0.108, 0.367, -0.051, -0.111, -0.175, 0.239, 0.04, 0.139, -0.002, 0.408]
        default: [-0.094, 0.247, -0.005, -0.027, -0.041, 0.201, 0.074, 0.056, -0.024, 0.139]
      scale_range: [-1.069, 0.115]
      weights: yzQ+NRKhDbSuofAx6K1dNreeV5H2rZmVTJMIKb0XwSb+ougzCpkFOFSxdzadHnMv6zVtre8odq90sDKsvbJlnxmpai4moAysPaB+qFgqGjTaoG+SmS9Km1Qsza8RGRUvL6DjMauYYKllsUsqbiAmpCUoN7ETqd6vHLCipgczu54fpz8uzo33szsXhSkHtAEtVxj6lJ4sj5PmJLgzdIcnLdcYdaWZFeyteDGzpVKhNieFKCIyiDROLtIspKtSsuEWtKxoMssjkzKfID4oVzM0L9Ia4JQBFdqR+ygqs/kOVbPLII6ewR32JoSkZy9jn+ctvS7gsKsm/qDAKBsoCDEQIuWtzSkIGf4w8JpZKlU0VyiwnEuWF6irlLUwGLR/Gtut55jroSUYaam2rEspJqAEKR6i3Kx7oqSsC6kAKCMzdRXlqq4o64hCMICdZCVENB6weJxflaEq25ljMYOxfByeoqwaLyrjEQapJ65DqGmhAyZFpcEjK6OEqLCozih/MZMStTGgpFoi/jSZIEOrc6aQNHshu5IzqUacE7BkL/ubO6xaGuovAxn5Lk6zZpCxIIuihyKKJSevTSwoKGismLBkIjklUSmunyYzE5PPoHUuM64moF6WPaz3mFCwarFIm0AkUaSAqrmPCquDq7irgx9JqEOtjqTRra6tsa+YrScp0JxkK5egdZ7vM66aPiyuLgavVqBulzAkfZQuLjEsUBW6NVqexKjLE92seygdr2wcJZ2aqdk0cS+/r7usYLE+ssOY/LAmMRod/qlbG/st2Kl4MaUaV5mjKIQUDS6aJ0CXOrQFkJ+snhpTpq8nVS13HpYqtSxap8cxfqVJorCeUZ4FIN8pHStFn0awW5AUJPCs+zHHGx2V/S1Onc8wszAblvisRJ/tLAib6i5NI/sk26E2J6krv6h1LWsmUijtpkeJM5MAgAAAAAAAAAAAAIAAgAAAAAAAAACAAIAAAACAAIAAgACAAIAAAACAAIAAgAAAAAAAAAAAAIAAAACAAAAAgAAANzZ2NyqXNrQ9FZMrR63YMC6juZrntNocCTsgtMOR+TBTnp0xgBk1OMs27jO2IFkwnzMirjg4SzOoKBuwCK+mGU2zj63AFWWmF5ysLO6qjiSTn6KZObDIF3icPKZkFAqokxrnKsEPlqkusOgu5xm+qBgqKSomsECgzCJyICCu2BZPMvIxpBb6rE4ZIyflqBsuQ6Jmmum0VhejL460sgyRMeIVayVkEsIahS8dKcYZ5CZ0LQmuLTDAHr+nKy0AtGaBQy3pNDUkiSy5HPiYDKjPMGcbKprMqgQZTTTNrHyNWLI9IhMfQByJMIowwTCUjMQtjzG6rh8tCSrAKxknjyX4IlyyahyMHA4ZD5VBMlewODCOIGGXvyzHFaUrd6damasgoh6VNLUc0S4fsd0xYo3SKVwrta/yrWqvE634I/kt6iA0szu0hByLKU8aCCeLrPao0J7yl6+wvR7XqRAmcRg4qWsXEKyBG6UpI6ooLygfcidsLecs6KzOJ+su8qiLr8sbGqz2rYkZ2KAYEQGtTCdCrSiaqpRRKTuZ46hbqI6VrbKnFQCvIpd/LzespKmIFJCjjZ+nrryqfizdKwMtsS4LFAAAAAAAgACAAIAAgAAAAIAAAAAAAAAAgACAAIAAgACAAAAAgAAAAAAAAACAAAAAgAAAAAAAgAAAAAAAAACAAAAAAACAAIAAgACAAAAAAACAAIAAAACAAIAAAACAAIAAAAAAAIAAgAAAAIAAgACAAIAAgACAAIAAgAAAAIAAgACARi60KykcxSzdF/kmdSzpKgwShxMJLZyYK6kNrvcfGKKHGkQooQ11qJMsaqZVIqSoBJgvq9WsbigvJ4kf4qZKHNgs2CU6lFaojxmYLdqjhqymnfkIg6fOliOo0jHBHvsy7pkTJBIVObAmMXUYQx4rmCgsYi0krAcoDyaaq8Kw/ZduqPugXCRMp0cZiCm4KB6zHZWXlmEn+ppcMFmlapkrrSqeZbGYmgQrLqxgLqSVGCw2Lacs8jBfKScpkSLlJ+GQCKjWpmEZ2SxAmUEwvixKKeWe2xqkKEUSgK0UJ56a4DBKHkGo+RqyrQOdm6D6G4Aml6cBMDI0+6hiK9keQamXmAKnL6q8kOktqJe2ICUr0S/gnhcXWS6FGAsvUhycmLamkx9Tq/4Ah6QRHwCrGCCKpWKo3RfEK/emZCgUJIAinZHEqoimdJxNLfKW6JlXKYwt46A1EyspIhpTKuqtyJdIpFWMnKykjRylQx3DIq8dIiAKIlypcC1QKVQk5SASHqyXGzE9Lbui3pGElnet6q3uqQwV9JPhKnyYLjTgqyicwSxLosCcnZxmMystrq4hlXKr4qU2qyg1wynyphKnrqVjoI4y/CkAgI8zZJVFgT2tSxG6iTcxopLhKgAAAIAzrQAAnS5oMCytAAAAAMYvpSJyqAAABDMYMAAAmisXgEswfx/+MQwsAIBTNRUU+AvnK8URCoWDLgIDBSkAgACAmioAgNsuDzSCKgAAAIDCMOYbGaIAgBo1bCwAgJQpAAB7Lo0fzByUGgAAzZ7TB1CIIiQ2jsUACg8xAhkOAIAAgDclAIAmFxWcIyIAgACASxzZlkcHAIDSnFYSAACRAgCAPxtjkOKuj6QAgBSzepwnjmCwkQ8vjyirfZWrpACAB4AXsACAwaovs26wAICdgFipWJe2MwAAJ7RVqgCAiac/gAipvZUGGRsUAADhGmcGKYRqHeGKcwCXFHQI0xAAAACA+xoAgCQZnBh6GgAAAIB6GhGX/pAAgAwZ/YUAAMeQAAB9GL2QUSntIgCA8i/+DbeErCnAEDaCgSHhlDMfAAAAgC0oAADYJBothigAgAAAziECEHSdAID8LW0gAAATIAAAvSJIDwKnd6UAgEexApVwhIqwMA+dgOScJRARogCAAADjsACA0qXYsUGxAAAAAPyoGJGdMgAAC7NrEgCAzZ8CAC6hSpyFIG8qAADUNN4Ra4O7MicTXojboZ2WAJYAgAuAKTEAgJIn7zPJMQAAAAA+L5CczigAAE4zxKYAgE2bVYBAFCQRuBqQiAAAh53kjfKBGiJriGgAepoajHAUAIAAANIgAAC1FVie4R4AgAAATRSjlE4hAAAzn8SRAAAVDQCARRvpjRqVxpIAAKwXyAgCAOWbeAMFgGcRdJB/ggAAAAA1nAAAXZeeEkScAAAAAEOYjwWGHACA25OBEQCAMo0AAMoTSIBzrt0iAABOoI0TAJH3MOsMi5XZrusLrKUAgMaErjAJgM2rKhGzMKCABID+qaufpjUAAFSora0AAJanfoM7qwyd+hmsjgCAFpBlAACAHpdBAJkAGRpEBxURAIAAAKaYAABDjg4TyZgAAAAACJVkCA6OAIBblB8YAICGBwAAaBbAg+40pC0AgHY264xJCFIYcxPXizYzIZSjLAAAB4BhowAAPjGwNHukAIAFgDcyvyDyrgCAFTaCMQCAcy0AANUxOCNUqCcmAIDKIBAhdo5MNGYKI5Nip7Eb4goAgImDPDUBgIuiuzIlNf2AAABpqISbOC4AgEMxlqUAABeWG4MLpXYMohfujgCAFpx6Ay+AwJLGBBoAMhR9jdOUAAAAANiWAAA4DjWWgJYAgAAAdIKiCpoLAABpmQIUAIAyDQAA0hQyECwpDCQAgJcw5ZgMBkusrxXGko4ma5i7IwCAAYD+rACAgyFxMrOqHYAAgDKgMhqooACAEDTwJwCAiCNugbYm5BEHnyESAIB0FN0BAoBRIO6GKgGXnO8K6REAAACAOCAAADuTIpdoIAAAAADkkCKRliIAANKdGpkAgBSUAIByFsCRXCuBKACAgi7Zjk2Dxy2oBu+KvyIAEvgiAIAAgK4sAADcJz4w/i0CAAAATSoEHbIcAIC+MjohAADQIyyA5yUZH/MKpwwAAGgVCwABAH4YZoN5AK8TpQQNEQCAAAAuFQCAXontGHUTAAAAAMcNiQKlgAAAABTHDQCAfAwAAL0RkYDmMnUsAIAUNQ+Yk4gmKsENWYt+MCCZtSoAAGwA6igAAKYvXTRHKgCAAQDgMEkdUq0AgAk13i0AACYrAQDnLaAd2zB+KgAAqTSxCKELUqxmFCCA8zBilcEqAAAAgBetAAASLrsy06wAgAAAJS71IB6wAACRNBswAAAFLAAALzDeIkUwGisAAAMy5BD0AjovkAnhh5Et8pDoJwCAAABPLQCA7S1XMJcsAIAAgBcvdhiBqQCA6zBsKgCAoSgMAKEsdxwbH9gYAAD0lkoHnYAPoFsFFgHcHtaLdh0AAACArqAAgOkazJhsoAAAAAAlGWATtJkAgE2ZoB4AgEQaAAB8IAUNDytTJQCA2SwoAeWI4yqLCWuAcCbBgSIiAAAAgAQqAACmJxMtFCkAgAAAYin7Cp+cAADALfojAIC6IgCAqiYOGVMuPCcAAOIwPRDAgYgsEwz4hlYqs5HUIwCAAIDnLAAAiip8MPsrAIAAAF4sdxWRpgCA4DGBJgCAbCQHABUpDhrLq9gdAACWMzIaTYdnL6EP0IhTpsyMnJ0AAACA4S4AADaoTi8FLwAAAABtqsaRpiMAgJEyvaEAgD+iQoCSoyMapTDGKACAHzVSmC+KHCBkFDKJUy4pnEEmAIAAAM0iAIBxLOczYh4AgAEAHiySDAKqAIBpNW0sAIBgJyGAzCxcGbUsMiYAAJowcRM5igkoFpAmgH0sWxEqJgAAAICRJAAADyoBLjomAIAAAAMqXB4+qwCAADCTKgCAUCYAgOIpLiCpn9wjAADdLekTlYxTL2eRzgHzGrUVER0AgACAti0AgIwhHS5kLgCAAICsI0SS2iEAAMcuZ5cAgNwPAAB0HpEdXKdInQCA1q4slqiIBSU5leAEXh4ZGEWQAAAAgMkhAIDQo4ytNiMAgACA4aY3mL0sAIA8qhWQAAB8oQEAYBrwnFqvoaQAgNitp5p1ixKuHYS+hnSryhb7pgCAAICvqwCANKvbsZWtAYAAgEetjpmBMwAAX7ICqQAAPaf0gHiprJ+UHQMaAICQmAQCD4Q2Ik+LGgH6lXsGCBQAgACAqSEAAMocqpV+IQAAAIDoHi6WGCIAgKKdOZIAgI0EAACgGs2NHiRypAGAXTDfn9GN+6gTDG0PcSpkFE2dAICOiAumBYCVoL4u66jugDSBTqmDliwxAIAgMcopAIBdnreC4B9TnFq1grE/sx0fA58LndaYBLAMpdipJJC/nKqbWxgTABGAAAAAAAAAAAAAAI+4KLCUsV0X06UPpEweeZVnH6cX6osdgG+DmwgXkDaFSo4AAAAAAAAAAFmx+zPAM5Wny6WInXwo25FglfiPbQegA2yFaoS+FyoYJoOHAAgAAwB8AGqyUrGcsm4dfJyMmTuUiBqsGogROIycAeQARg3IrHyqaKoSGHeWS5SyjAwAIwAAgAAAAAAAAAAA84inAA8AAAAAAAAAAAAFsAM0kzQ/qMylDJxGKW0AAAAAgAAAAAAAAAAArrIrrUqvbBwTnHaa6pbHtxisPKnPotGmwaJ7JvKwgTOMNDqo8aWlnC4pmIC8gAOAAAAAAAAAAAAmAiwJ5gIAAAAAAAAAAIW0sqrHrpAdVJ3YnCqat6Cso1SbxgqUAAeBkIKqMyUxIzSHKGQqDqQ1jwIAEQAAAAAAAAAAAAAAtLikrySvgp8CpyqkliU2sOOw47CVGwyaWZaGkQKAAAAAgAAAAAAAAAAAdq31q9OrdBjPlrqUBZB4B0cBAQAAAAAAAAAAAAiyU7AosBgcu5rPmFSVXqTBnmWbnQ2qgp+ILIfGLUKYYjXuIwAiJ52CJxY/qT0=
  # Where boxes of two classes overlap by more than iou, remove the lower one, or scale it by demote.
  - inter_class_nms: {iou: 0.8, demote: 0.6, winner_floor: 0.01}

# Which sizes, crowds and classes the labels covered. Elsewhere the tuning fades out. Do not edit.
trust:
  box_size:
    start: -2.5
    values: [0.16, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.26]
  mean_size:
    start: -2.0
    values: [0.86, 0.24]
  crowding:
    start: 1.625
    values: [0.52, 1.0, 0.34]
  thresholds: {default: 0.3854, melon: 0.4376, pumpkin: 0.3417, apple: 0.4156}

# After the steps, a box is reported if its score is above this threshold.
conf: 0.3854

# Thresholds that replace conf for single classes. Lower finds more objects and more false positives.
class_conf: {melon: 0.4376, pumpkin: 0.3417, apple: 0.4156}

# An image gets no box unless the network's own best score in it is above this, as with stock NMS.
image_conf: 0.25

# The classes of the model that the recipe was tuned for. A model with other classes is rejected.
names: [melon, pumpkin, apple]

# What the recipe was tuned on and for, and what to expect of it. Only `yolo-postopt check` tests these.
origin:
  weights: body=69b57bd0 box=8020aae1 class=8b57e4f2
  data: 4105e2d95c02d521e44464502cedea9d
  images: 120
  verdict: gain
  objective: balanced
  expected:
    objective: [0.7615, 0.007488]
    map: [0.6334, 0.009618]
    map50: [0.9155, 0.006512]
    f1: [0.8895, 0.006883]
    precision: [0.9142, 0.007645]
    recall: [0.8534, 0.009193]
    image_precision: [1.0, 0.0]
    image_recall: [1.0, 0.0]
  expected_classes:
    melon:
      groups: 103.24
      recall: [0.8512, 559.6]
      precision: [0.8563, 511.1]
      f1_gain: [0.02169, 0.006092]
    pumpkin:
      groups: 102.08
      recall: [0.8481, 491.5]
      precision: [0.9531, 359.7]
      f1_gain: [0.02326, 0.006385]
    apple:
      groups: 86.47
      recall: [0.8673, 331.0]
      precision: [0.9735, 176.3]
      f1_gain: [0.01439, 0.005743]
  output:
    images: 120
    overall:
      boxes_per_image: [12.525, 3.1989, 120]
      empty_fraction: [0.0, 0.0, 120]
      score: [0.9054, 0.046, 120]
      box_size: [-2.0255, 0.0544, 120]
      brightness: [4.6371, 0.096, 120]
      contrast: [3.5927, 0.1491, 120]
      sharpness: [-1.6297, 0.0895, 120]
    classes:
      melon:
        boxes_per_image: [5.575, 2.2423, 120]
        score: [0.8806, 0.0774, 120]
      pumpkin:
        boxes_per_image: [4.4417, 1.8788, 120]
        score: [0.9153, 0.0727, 120]
      apple:
        boxes_per_image: [2.5083, 1.5329, 120]
        score: [0.9398, 0.0561, 112]
