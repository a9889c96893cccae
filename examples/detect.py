"""Export torchvision's Faster R-CNN as it comes, and run the one file on two sizes of image."""

import onnxruntime
import torch
from torchvision.models import detection

import onnxscript_nanfix as nanfix

# For real detections, pass weights="DEFAULT" alone, which downloads them.
model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=5).eval()
nanfix.export(
    model,
    ([torch.rand(3, 240, 320)],),
    "detector.onnx",
    input_names=["image"],
    output_names=["boxes", "labels", "scores"],
    dynamic_shapes={"image": {1: "height", 2: "width"}},
)

session = onnxruntime.InferenceSession("detector.onnx")
for size in ((480, 640), (333, 201)):
    image = torch.rand(3, *size)
    boxes, labels, scores = session.run(None, {"image": image.numpy()})
    print(f"{size}: {len(boxes)} boxes, and eager finds {len(model([image])[0]['boxes'])}")
