"""Exports three detectors with their post-processing, and with seeded weights.

    pip install torch torchvision ultralytics
    python -m zoo.detectors FOLDER    # from benchmarks/

Their scores are scaled so that `picture` finds no boxes at a contrast of 0, and more as the contrast grows.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

SIDES = {"yolo11n": 640, "ssdlite": 320, "mask-rcnn": 320}


def picture(name: str, contrast: float, seed: int = 0) -> np.ndarray:
    """Returns grey with blocks of noise at several scales, in the form that a detector takes."""
    rng, side = np.random.default_rng(seed), SIDES[name]
    layers = (rng.standard_normal((3, side // n, side // n)).repeat(n, 1).repeat(n, 2) for n in (1, 4, 16, 64))
    pixels = (0.45 + contrast * 0.1 * sum(layers)).astype(np.float32)
    return pixels[None] if name == "yolo11n" else pixels


def _calibrate(module, run) -> None:
    """Gives each batch norm the scale of its input, so that activations grow with the contrast and do not fade."""

    def fit(norm, arguments) -> None:
        norm.running_var.fill_(arguments[0].square().mean())

    hooks = [each.register_forward_pre_hook(fit) for each in module.modules() if hasattr(each, "running_var")]
    run()
    for hook in hooks:
        hook.remove()


def _rescale(layers, run, spread: float) -> None:
    """Scales some layers so that their results have this standard deviation."""

    def fit(layer, arguments) -> None:
        layer.bias.zero_()
        layer.weight *= spread / layer.forward(*arguments).std()

    hooks = [layer.register_forward_pre_hook(fit) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()


def _yolo(file: Path, x) -> None:
    import ultralytics

    yolo = ultralytics.YOLO("yolo11n.yaml")
    model = yolo.model.eval()
    _calibrate(model, lambda: model(x))
    classes = [branch[-1] for branch in model.model[-1].cv3]
    _rescale(classes, lambda: model(x), 1)
    for layer in classes:
        layer.bias.fill_(-7)
    model.pt_path = str(file.with_name("yolo-draft.pt"))
    shutil.move(yolo.export(format="onnx", nms=True, simplify=False, opset=17, imgsz=x.shape[-1]), file)


def _export(model, file: Path, x) -> None:
    import torch

    names = list(model([x])[0])
    axes = {name: [0] for name in names}
    options = {"input_names": ["images"], "output_names": names, "dynamic_axes": axes}
    torch.onnx.export(model, ([x],), str(file), opset_version=17, dynamo=False, **options)


def _ssdlite(file: Path, x) -> None:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, score_thresh=0.3).eval()
    _calibrate(model, lambda: model([x]))
    _rescale([each[-1] for each in model.head.classification_head.module_list], lambda: model([x]), 1)
    _export(model, file, x)


def _mask_rcnn(file: Path, x) -> None:
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    sizes = {"min_size": 320, "max_size": 320, "rpn_post_nms_top_n_test": 100}
    model = maskrcnn_resnet50_fpn(weights_backbone=None, box_score_thresh=0.12, **sizes).eval()
    _calibrate(model, lambda: model([x]))
    _rescale([model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score], lambda: model([x]), 1)
    _rescale([model.rpn.head.bbox_pred, model.roi_heads.box_predictor.bbox_pred], lambda: model([x]), 0.2)
    _rescale([model.roi_heads.mask_predictor.mask_fcn_logits], lambda: model([2 * x - x.mean()]), 1)
    _export(model, file, x)


def main(folder: str) -> None:
    import torch

    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, export in zip(SIDES, (_yolo, _ssdlite, _mask_rcnn), strict=True):
        torch.manual_seed(0)
        with torch.no_grad():
            export(Path(folder, f"{name}.onnx").absolute(), torch.from_numpy(picture(name, 1)))


if __name__ == "__main__":
    main(*sys.argv[1:])
