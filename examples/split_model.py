"""Runs a language model in two processes: one does the prefill, and the other decodes.

The KV cache goes from one paged cache to the other through the engine. One request is aborted while
its pages are being written, and the next request gets those pages at once. Each answer must have
the tokens of an unsplit run.

It needs PyTorch and transformers, and downloads distilbert/distilgpt2 unless --model names another.
"""

import argparse
import multiprocessing
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import anyverbs

BLOCKS, BLOCK_TOKENS, NEW_TOKENS = 64, 4, 20
TIMEOUT = 120
PROMPTS = [
    "The first thing that a visitor to the old harbour notices is",
    "This request is given up while its cache is still on its way to the other process",
    "To bake a loaf of bread at home, you will need flour, water, salt and",
]
ABORTED = 1


class Worker:
    """A model with a cache of [layer][key or value][block][token][head][channel]."""

    def __init__(self, name: str, engine: anyverbs.Engine) -> None:
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name)
        layers = self.model(torch.tensor([[0]])).past_key_values.layers
        _, heads, _, channels = layers[0].keys.shape
        shape = (len(layers), 2, BLOCKS, BLOCK_TOKENS, heads, channels)
        self.pages = torch.zeros(shape, dtype=self.model.dtype)
        self.cache = engine.register(self.pages)

    def prefill(self, prompt: list[int], blocks: list[int]) -> int:
        """Fills the blocks, and returns the first new token."""
        output = self.model(torch.tensor([prompt]))
        slots = self.pages.flatten(2, 3)
        for stored, layer in zip(slots, output.past_key_values.layers, strict=True):
            both = torch.cat([layer.keys, layer.values])
            stored[:, places(blocks, len(prompt))] = both.transpose(1, 2)
        return int(output.logits[0, -1].argmax())

    def decode(self, blocks: list[int], length: int, first: int) -> list[int]:
        """Goes on from the `length` tokens in the blocks."""
        past, tokens = DynamicCache(), [first]
        for layer, stored in enumerate(self.pages.flatten(2, 3)):
            keys, values = stored[:, places(blocks, length)].transpose(1, 2).split(1)
            past.update(keys, values, layer)
        while len(tokens) < NEW_TOKENS:
            output = self.model(torch.tensor([tokens[-1:]]), past_key_values=past)
            tokens.append(int(output.logits[0, -1].argmax()))
        return tokens

    def unsplit(self, prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False}
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return [int(token) for token in output[0, len(prompt) :]]


def say(line: str) -> None:
    """In one write, since two processes print."""
    print(line + "\n", end="", flush=True)


def places(blocks: list[int], length: int) -> list[int]:
    return [blocks[n // BLOCK_TOKENS] * BLOCK_TOKENS + n % BLOCK_TOKENS for n in range(length)]


def blocks_for(prompt: list[int], first: int, step: int) -> list[int]:
    return [(first + n * step) % BLOCKS for n in range(-(-len(prompt) // BLOCK_TOKENS))]


def write_until_revoked(
    engine: anyverbs.Engine, source: anyverbs.Memory, ticket: anyverbs.Ticket
) -> None:
    """Stands for a slow sender. Without the revocation it would overwrite the next request."""
    try:
        while True:
            engine.write(source, ticket).wait()
    except anyverbs.RevokedError as error:
        say(f"prefill: {error}")


def run_prefill(decode: Connection, name: str) -> None:
    with anyverbs.Engine() as engine:
        worker, slow = Worker(name, engine), []
        for request, prompt, ticket in iter(decode.recv, None):
            blocks = blocks_for(prompt, first=request, step=len(PROMPTS))
            first, source = worker.prefill(prompt, blocks), worker.cache[:, :, blocks]
            if request == ABORTED:
                arguments = (engine, source, ticket)
                slow.append(threading.Thread(target=write_until_revoked, args=arguments))
                slow[-1].start()
            else:
                engine.write(source, ticket)
            engine.notify(ticket, str(first).encode())
        for thread in slow:
            thread.join()


def run_decode(prefill: Connection, name: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    with anyverbs.Engine(listen="127.0.0.1:0") as engine:
        worker = Worker(name, engine)
        for request, text in enumerate(PROMPTS):
            prompt = tokenizer.encode(text)
            # Every request gets the same pages.
            blocks = blocks_for(prompt, first=40, step=7)
            with worker.cache[:, :, blocks].lease("w") as lease:
                prefill.send((request, prompt, lease.ticket))
                first = int(lease.notice().wait(TIMEOUT))
                # The aborted request's sender goes on writing after this.
                lease.filled().wait(TIMEOUT)
            if request == ABORTED:
                say(f"decode: aborted request {request}")
                continue
            tokens = worker.decode(blocks, len(prompt), first)
            if tokens != worker.unsplit(prompt):
                sys.exit(f"decode: request {request} differs from an unsplit run")
            answer = text + tokenizer.decode(tokens)
            say(f"decode: request {request} equals an unsplit run: {answer!r}")
        prefill.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    name = parser.parse_args().model
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=run_prefill, args=(theirs, name), daemon=True)
    process.start()
    theirs.close()
    run_decode(ours, name)
    process.join()
    sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
