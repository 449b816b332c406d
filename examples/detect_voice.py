"""Say when someone speaks in a recording, chunk by chunk as from a microphone, with Silero's voice detector.

python examples/detect_voice.py silero_vad.onnx speech.wav

The recording is 16-bit mono at 16 kHz. The detector's recurrent state stays in the server.
"""

import argparse
import wave

import numpy as np

import clinfer

RATE, CHUNK, CONTEXT = 16000, 512, 64


def chunks(path):
    """Each has the end of the one before in front."""
    with wave.open(path) as recording:
        if recording.getparams()[:3] != (1, 2, RATE):
            raise SystemExit(f"{path} must be 16-bit mono at {RATE} Hz")
        window = np.zeros(CONTEXT + CHUNK, np.float32)
        while len(samples := np.frombuffer(recording.readframes(CHUNK), "<i2")) == CHUNK:
            window = np.concatenate([window[-CONTEXT:], samples / np.float32(32768)])
            yield window


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recording")
    parser.add_argument("--address", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    with clinfer.connect(arguments.address) as client:
        net = client.load_network(arguments.model, state={"state": "stateN"})
        with net.sequence() as sequence:
            is_speaking = False
            for number, chunk in enumerate(chunks(arguments.recording)):
                probability = sequence.run({"input": chunk[None], "sr": RATE})["output"].item()
                if is_speaking != (probability > (0.35 if is_speaking else 0.5)):
                    is_speaking = not is_speaking
                    print(f"{number * CHUNK / RATE:.2f} s: speech {'starts' if is_speaking else 'ends'}")


if __name__ == "__main__":
    main()
