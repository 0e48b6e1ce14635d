version: 1
input: {imgsz: 192, multi_label: true, nms_free: false, pad: 0}
steps:
  - nms: {iou: 0.75, overlap: iou}
  - vote: {iou: 0.775, score: keep}
  - rescore:
      coefficients: {bias: 1.009, score: 1.5107, sure: -0.0189, support_50: 0.1405, support_70: 0.2838, support_85: 
          0.025, agreement: -0.8891, steadiness: 0.2711, crowding: 0.4008, crowding_50: -11.6825, crowding_70: 
          1.7139, shadow: -3.7893, rival: -0.1538, width: -0.2787, height: -0.2327, aspect: 0.4364, width_squared: 
          0.2056, height_squared: -0.061, width_height: -0.2591}
      class_coefficients:
        melon: {bias: -0.4635, crowding: 0.0437, width: -0.0267, height: 0.0324, aspect: 0.0221}
        pumpkin: {bias: 0.2498, crowding: -0.0276, width: 0.0987, height: 0.0755, aspect: -0.0042}
        apple: {bias: 0.2122, crowding: 0.0314, width: -0.113, height: -0.1386, aspect: 0.0249}
  - inter_class_nms: {iou: 0.8, demote: 0.5}
conf: 0.3519
class_conf: {melon: 0.4304, apple: 0.426}
names: [melon, pumpkin, apple]
