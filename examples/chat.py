"""Chats with a patched language model in the terminal, and prints each reply as it is written.

    python examples/chat.py [--model NAME_OR_FOLDER] [--temperature T] [--new-tokens N]

Each line of the input is a message. Ctrl-C cuts a reply short, and Ctrl-D ends the chat.
"""

import argparse
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import hopkern

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def questions() -> Iterator[str]:
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            return


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--new-tokens", type=int, default=1024, help="the most in a reply")
    arguments = parser.parse_args()
    if not arguments.temperature >= 0 or arguments.new_tokens < 1:
        parser.error("--temperature must be at least 0, and --new-tokens at least 1")
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        if tokenizer.chat_template is None:
            raise ValueError(f"{arguments.model} has no chat template")
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
        hopkern.patch(model.to(DEVICE))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    options = {"max_new_tokens": arguments.new_tokens, "do_sample": arguments.temperature > 0}
    if options["do_sample"]:
        options |= {"temperature": arguments.temperature, "top_p": 0.9}

    messages = []
    for question in filter(str.strip, questions()):
        asked = [*messages, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_tensors="pt"
        ).to(DEVICE)
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        start = time.perf_counter()
        try:
            tokens = model.generate(**prompt, streamer=streamer, **options)
        except KeyboardInterrupt:
            print("\n[stopped]")
            continue
        reply = tokens[0, prompt["input_ids"].shape[1] :]
        print(f"[{len(reply)} tokens, {len(reply) / (time.perf_counter() - start):.0f} a second]")
        text = tokenizer.decode(reply, skip_special_tokens=True)
        messages = [*asked, {"role": "assistant", "content": text}]


if __name__ == "__main__":
    main()
