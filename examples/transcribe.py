"""Transcribe up to 30 seconds of English speech with Whisper, as Optimum exports it.

python examples/transcribe.py FOLDER speech.wav

The recording is 16-bit mono at 16 kHz. The encoder's result and the decoder's caches stay on the device.
"""

import argparse
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import clinfer

RATE, WINDOW, HOP, FRAMES, BANDS = 16000, 400, 160, 3000, 80
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
END = "<|endoftext|>"
MOST_TOKENS = 224


def mel_filters():
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, BANDS + 2)[:, None]
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    low, middle, high, frequencies = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    slopes = np.minimum((frequencies - low) / (middle - low), (high - frequencies) / (high - middle))
    return slopes.clip(0) * 2 / (high - low)


def log_mel(samples):
    padded = np.pad(np.pad(samples, (0, FRAMES * HOP))[: FRAMES * HOP], WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10((mel_filters() @ power.T).clip(1e-10))
    return ((levels.clip(levels.max() - 8) + 4) / 4).astype(np.float32)[None]


class Transcriber:
    def __init__(self, client, folder):
        self.encoder = client.load_network(folder / "encoder_model.onnx")
        self.decoder = client.load_network(folder / "decoder_model_merged.onnx", state="auto")

    def tokens(self, features, prompt, most, end=None):
        encoded = self.encoder.run({"input_features": features}, keep=["last_hidden_state"])
        ids, tokens = prompt, []
        with encoded["last_hidden_state"] as hidden, self.decoder.sequence() as sequence:
            while len(tokens) < most and ids != [end]:
                logits = sequence.run({"input_ids": [ids], "encoder_hidden_states": hidden})["logits"]
                ids = [int(logits[0, -1].argmax())]
                tokens += ids
        return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recording")
    parser.add_argument("--address", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    with wave.open(arguments.recording) as recording:
        if recording.getparams()[:3] != (1, 2, RATE):
            raise SystemExit(f"{arguments.recording} must be 16-bit mono at {RATE} Hz")
        samples = np.frombuffer(recording.readframes(FRAMES * HOP), "<i2") / 32768
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).compile()
    *prompt, end = tokenizer.encode("".join([*PROMPT, END]), add_special_tokens=False).ids
    with clinfer.connect(arguments.address) as client:
        tokens = Transcriber(client, arguments.folder).tokens(log_mel(samples), prompt, MOST_TOKENS, end)
    print(tokenizer.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
