"""Speaks a text with a Piper voice, into a WAV file. The length of the sound is decided on the OpenCL device.

    python examples/speak.py "Hello there." -o hello.wav

Needs the extra `texelc[examples]`, and `pip install piper-tts` for its phonemes. The first run downloads the voice.
"""

import argparse
import io
import json
import sys
import wave
from pathlib import Path

import texelc

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", default="speech.wav", metavar="FILE")
    parser.add_argument("--voice", metavar="FILE", help="an ONNX file, with its .onnx.json beside it")
    parser.add_argument("--device", help="index or part of a name, as `texelc devices` lists them")
    arguments = parser.parse_args()
    if not arguments.text.strip():
        parser.error("there is no text to speak")

    from huggingface_hub import hf_hub_download
    from piper import PiperConfig, PiperVoice

    file = arguments.voice or hf_hub_download(*VOICE)
    settings = f"{file}.json" if arguments.voice else hf_hub_download(VOICE[0], f"{VOICE[1]}.json")
    config = PiperConfig.from_dict(json.loads(Path(settings).read_bytes()))
    voice = PiperVoice(texelc.InferenceSession(file, device=arguments.device), config)
    sound = io.BytesIO()
    with wave.open(sound, "wb") as frames:
        voice.synthesize_wav(arguments.text, frames)
    Path(arguments.output).write_bytes(sound.getvalue())


if __name__ == "__main__":
    try:
        main()
    except (texelc.Error, OSError) as error:
        sys.exit(f"error: {error}")
