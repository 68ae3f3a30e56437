"""Finds objects in a picture, and draws their boxes. The whole model runs on the OpenCL device, suppression included.

    yolo export model=yolo11n.pt format=onnx nms=True    # from `pip install ultralytics`
    python examples/detect.py yolo11n.onnx street.jpg -o boxes.png

Needs the extra `texelc[examples]`.
"""

import argparse
import ast
import sys

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import texelc

GREY = 114, 114, 114
"""YOLO is trained on pictures that this colour fills up to a square."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("-o", "--output", default="boxes.png", metavar="FILE")
    parser.add_argument("--device", help="index or part of a name, as `texelc devices` lists them")
    arguments = parser.parse_args()

    picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
    model = texelc.compile(arguments.model, arguments.device)
    height, width = (size if isinstance(size, int) else 640 for size in model.inputs[0].shape[2:])
    fitted = ImageOps.pad(picture, (width, height), color=GREY, centering=(0, 0))
    found, *_ = model.run({model.inputs[0].name: np.float32(fitted).transpose(2, 0, 1)[None] / 255}).values()
    if found.shape[-1] != 6:
        sys.exit("error: the model gives no finished boxes: export it with nms=True")

    names = ast.literal_eval(model.metadata.custom_metadata_map.get("names", "{}"))
    scale, pen = max(picture.width / width, picture.height / height), ImageDraw.Draw(picture)
    for *corners, score, kind in found[0][found[0, :, 4] > 0]:
        box, label = [round(float(edge) * scale) for edge in corners], f"{names.get(int(kind), int(kind))} {score:.2f}"
        pen.rectangle(box, outline="lime", width=2)
        pen.text((box[0] + 4, box[1] + 2), label, fill="lime")
        print(label, *box)
    picture.save(arguments.output)


if __name__ == "__main__":
    try:
        main()
    except (texelc.Error, OSError) as error:
        sys.exit(f"error: {error}")
