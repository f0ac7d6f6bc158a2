"""Prints what timm gives for the images on the command line. It keeps torchvision in a process of its own."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import onnxce
from models.real_timm import timm
from onnxce.data.preprocessor import Preprocessor

model, folder, *files = sys.argv[1:]
images = [Image.open(file) for file in files]
original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
logits = [original(transform(image)[None])[0].tolist() for image in images]

gaps = []
for side, crop, mode, kind in itertools.product((31, 64), (0.875, 1.0), ("center", "squash"), ("bicubic", "bilinear")):
    settings = original.pretrained_cfg | {"input_size": (3, side, side), "crop_pct": crop}
    settings |= {"crop_mode": mode, "interpolation": kind}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    ours = Preprocessor(Path("config.json"))
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(settings))
    gaps += [float(np.abs(ours.pixels(image) - theirs(image).numpy()).max()) for image in images]

print(json.dumps({"logits": logits, "largest_gap": max(gaps), "by_name": onnxce.evaluate(model, folder).loss}))
