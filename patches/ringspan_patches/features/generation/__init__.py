"""`ringspan.generate`: transformers' own loop, around a model whose K/V cache is spread over the ring.

    function.py   arguments.py    the ranks compare their arguments, and refuse what cannot work
        |
    loop.py       transformers' loop runs on every rank, and all follow the first one's tokens
        |
        +-- prefill.py    prompts.py    once: the ring's forward, on each distinct prompt
        +-- decode.py                   then: the new token on all ranks, each against its own keys
                |
            cache.py      slots.py      what a rank keeps, and where

A *column* is a token's place in its row, padding included. A row's *answer* is the tokens that follow its prompt.
"""
