"""Transcribes English speech in a WAV file with Whisper. The decoder's caches stay on the OpenCL device.

    pip install '.[examples]' 'optimum-onnx[onnxruntime]'
    python examples/transcribe.py speech.wav

The first run downloads the model from Hugging Face and exports it with optimum, unless `--model` names the folder of
such an export.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from exporting import exported
from tokenizers import Tokenizer

import texelc

REPOSITORY = "openai/whisper-tiny"
PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
RATE, WINDOW, HOP, BANDS = 16000, 400, 160, 80
CLIP = 30 * RATE
"""The encoder takes so many samples at once."""
MAX_TOKENS = 448


def mel_filters() -> np.ndarray:
    """Returns triangles of equal area on Slaney's scale, which is linear below 1 kHz and logarithmic above."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)[:, None]
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)


def features(samples: np.ndarray) -> np.ndarray:
    """Returns the log-mel spectrogram of up to 30 seconds, as the encoder takes it."""
    padded = np.pad(np.pad(samples, (0, CLIP - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:CLIP:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10((mel_filters() @ power.T).clip(1e-10))
    return ((levels.clip(levels.max() - 8) + 4) / 4).astype(np.float32)[None]


def decode(decoder: texelc.Model, heard: np.ndarray, tokenizer: Tokenizer) -> str:
    state, end = decoder.new_state(), tokenizer.token_to_id("<|endoftext|>")
    tokens, said = [tokenizer.token_to_id(each) for each in PROMPT], []
    while tokens != [end] and state.length + len(tokens) < MAX_TOKENS:
        inputs = {"input_ids": [tokens], "encoder_hidden_states": heard, "use_cache_branch": [state.length > 0]}
        tokens = [int(decoder.run(inputs, state=state)["logits"][0, -1, : end + 1].argmax())]
        said += tokens
    return tokenizer.decode(said).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="an exported model")
    parser.add_argument("--device", help="index or part of a name, as `texelc devices` lists them")
    arguments = parser.parse_args()

    channels, rate = soundfile.read(arguments.file, always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, RATE)
    folder = arguments.model or exported(REPOSITORY, "automatic-speech-recognition-with-past")
    encoder = texelc.compile(folder / "encoder_model.onnx", arguments.device)
    decoder = texelc.compile(
        folder / "decoder_model_merged.onnx", arguments.device, state="auto", last_position=["logits"]
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for start in range(0, len(samples), CLIP):
        heard = encoder.run({"input_features": features(samples[start : start + CLIP])})["last_hidden_state"]
        print(decode(decoder, heard, tokenizer), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (texelc.Error, soundfile.LibsndfileError) as error:
        sys.exit(f"error: {error}")
