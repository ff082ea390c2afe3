"""Calls on a pool of states, and the oracle's results for them."""

from itertools import accumulate

import torch

from checks import relative_error
from ops.delta_rule import oracle
from ops.delta_rule.cases import make_call

TOKENS = ("q", "k", "v", "g", "beta")


class Batch:
    """Packed sequences of these lengths, a token of padding, and a pool of `[HV, V, K]` states."""

    def __init__(self, device, lengths, rows=8, pool_dtype=torch.float32, **options):
        self.device, self.lengths = device, lengths
        self.starts = [0, *accumulate(lengths)]
        shape = {"group": 2, "key_dim": 32, "value_dim": 16, "decay": 0.02} | options
        self.call = make_call(
            device,
            self.starts[-1] + 1,
            offsets=self.starts,
            state=False,
            state_v_first=True,
            **shape,
        )
        self.tokens = [self.call[name] for name in TOKENS]
        for x in self.tokens:
            x[:, -1] = torch.nan
        self.offsets = self.call["cu_seqlens"]
        # Rows lie apart, as in a pool that holds every layer's states.
        layers = torch.randn(rows, 2, 2, shape["value_dim"], shape["key_dim"], device=device)
        self.pool = layers.to(pool_dtype)[:, 1]
        self.before = self.pool.clone()

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def exact(self, n, row, tokens=None):
        """Sequence n's output and state after these of its tokens, from a row or from zeros."""
        places = [
            self.starts[n] + t for t in (range(self.lengths[n]) if tokens is None else tokens)
        ]
        call = {name: x for name, x in self.call.items() if name != "cu_seqlens"}
        call |= {name: call[name][:, places] for name in TOKENS}
        call["initial_state"] = None if row is None else self.before[row, None]
        out, state = oracle.gated_delta_rule(
            **{name: x.double() if torch.is_tensor(x) else x for name, x in call.items()}
        )
        return out[0], state[0]

    def part(self, out, n):
        return out[0, self.starts[n] : self.starts[n + 1]]

    def assert_outputs(self, out, rows):
        """`rows` has the one that each right sequence starts from."""
        assert not out[0, -1].any()
        for n, row in rows.items():
            assert_close(self.part(out, n), self.exact(n, row)[0])

    def assert_pool(self, states):
        """These rows hold these states, and no other has changed."""
        for row in range(len(self.pool)):
            if row in states:
                assert_close(self.pool[row], states[row])
            else:
                assert torch.equal(self.pool[row], self.before[row]), row

    def assert_advanced(self, out, rows):
        self.assert_outputs(out, rows)
        self.assert_pool({row: self.exact(n, row)[1] for n, row in rows.items()})


def assert_close(found, exact):
    assert relative_error(found, exact) < 6e-3
