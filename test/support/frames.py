"""Frames of noise, and what OpenCV makes of them."""

import cv2
import numpy as np

_CONVERSIONS = {
    "NV12": cv2.COLOR_YUV2RGB_NV12,
    "NV21": cv2.COLOR_YUV2RGB_NV21,
    "BGR": cv2.COLOR_BGR2RGB,
    "RGBA": cv2.COLOR_RGBA2RGB,
}


def noise_frame(picture, seed=0):
    """Every byte is random, padding included, so a read at any wrong place shows."""
    return np.random.default_rng(seed).integers(0, 256, picture.frame_shape, np.uint8)


def expected_input(frame, picture, size, input_size):
    """The frame as [3, height, width] floats from 0 to 1. The letterbox is laid out as ultralytics does it."""
    (height, width), (rows, columns) = size, input_size
    if picture.format.startswith("NV"):
        frame = np.concatenate([frame[:height, :width], frame[picture.luma_rows or height :, :width]])
    elif picture.stride:
        frame = frame[:, : width * len(picture.format)].reshape(height, width, -1)
    pixels = cv2.cvtColor(frame, _CONVERSIONS[picture.format]) if picture.format != "RGB" else frame
    if picture.fit == "stretch":
        pixels = cv2.resize(pixels, (columns, rows))
    else:
        scale = (min if picture.fit == "letterbox" else max)(rows / height, columns / width)
        pixels = cv2.resize(pixels, (round(width * scale), round(height * scale)))
        spare = [abs(room - own) for room, own in zip(input_size, pixels.shape, strict=False)]
        if picture.fit == "crop":
            pixels = pixels[spare[0] // 2 :, spare[1] // 2 :][:rows, :columns]
        else:
            pixels = np.pad(pixels, [(n // 2, n - n // 2) for n in (*spare, 0)], constant_values=picture.fill)
    return pixels.transpose(2, 0, 1) / np.float32(255)
