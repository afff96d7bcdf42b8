"""Draws the source of forwards that mix fusable steps with all kinds of Python."""

import random
import re

HEADER = """
from contextlib import nullcontext, suppress
import torch
from {package}.drawn_parts import Parts, apply_rotary, listed

class Model(Parts):
"""

# In these, `$v` is a variable, `$e` an expression, `$c` a condition, `$s` a statement and `$b` a
# block. The block of a `$loop` may jump, and a `$failing` one may raise. `$t` is one variable
# throughout a template.
STEPS = [
    "$v + $v",
    "$e + $e",
    "$v + $e * gate",
    "self.norm($e)",
    "self.norm($v)",
    "self.layer_norm($v + $v)",
    "self.act($e)",
    "self.act(self.linear($v))",
    "self.act($v) * $e",
    "$v * $v.tanh()",
    "self.plain_norm($e) * (1 + gate) + gate",
    "apply_rotary(self.norm($e), cos, sin)",
]
EXPRESSIONS = [
    "$v",
    "self.linear($e)",
    "self.wrapped($e)",
    "$e.to($v.dtype)",
    "$e.float().type_as($v)",
    "($e if $c else $e)",
    "($v if $c else $v)",
    "($c and [$e] or [$e])[0]",
    "(w := $e)",
    "w",
    "self.seen($e)",
    "self.seen(x=$e, other=$e)",
    "listed(*[$e, $v], $e)[-2]",
    "listed($e, **{'key': $e})[0]",
    "[x + $v for x in ($v, $v)][1]",
    "(lambda x: x + b)($e)",
    "{0: $e, 1: $e}[int($c)]",
    "$e[:, : self.seen(9), ...]",
    "({torch.float64: a}[$v.dtype] if flags is None else $v)",
    "-$e",
]
HELPERS = ["self.helper($e, $e)", "self.helper($v, b=$e, key=$v)", "self.helper($e, $v, *[$e])"]
CONDITIONS = [
    "flags[0]",
    "flags[1]",
    "not flags[2]",
    "$v is not None",
    "$v.dtype == torch.float32",
    "(self.nothing is not None and self.nothing.dtype == $v.dtype)",
    "($c or $c)",
    "($c and $c)",
    "self.seen(flags[1])",
    "(0 < $e.dim() < self.seen(4))",
]
FUSIONS = [
    "$t = $v + $v\n$s\n$v = self.norm($t)",
    "$t = $t if $c else $t + $v\n$s\n$v = self.layer_norm($t)",
    "$t = self.act(self.linear($v))\n$s\n$v = $t * self.wrapped($v)",
    "$t = self.plain_norm($v)\n$s\n$v = $t * (1 + gate) + gate",
    "$t = self.norm($v)\n$s\n$v = apply_rotary($t, cos, sin)",
]
SIMPLE = [
    *["$v = $e"] * 6,
    "$v = $v",
    "$v = $v = $e",
    "$v, $v = $e, $e",
    "$v, $v = $v, $v",
    "$v, *_ = listed($e, $e)",
    "$v: torch.Tensor = $e",
    "$v: torch.Tensor",
    "del $t\n$t = w",
    "del $t\nif flags[1]:\n    $t = w + w\nelse:\n    $t = w",
    "self.seen($e)",
    "self.kept = $e",
    "assert $e.dim() == 3, f'{$v}'",
    "def inner($t):\n    $t = -$t\n    return $t\nw = inner(w)",
    "if $c:\n    return $e",
]
WRITES = ["$v += $e", "$v.mul_(0.5)", "$v[0] = $e[1]", "$v = self.halved($v)", "gate *= 0.5"]
ERRORS = [
    "$t = $v + cos.T\n$v = w\n$v = self.norm($t)",
    "flags[9]",
    "$v = flags[9]",
    "$v = self.linear(cos.T)",
    "if $c:\n    raise IndexError",
]
JUMPS = ["if $c:\n    break", "if $c:\n    continue"]
COMPOUND = [
    *["if $c:\n    $b", "if $c:\n    $b\nelse:\n    $b"] * 2,
    "for _ in range(2):\n    $loop",
    "for $v in [$e, $e]:\n    $loop\nelse:\n    $b",
    "with nullcontext():\n    $b",
    "with self.manager:\n    $b",
    "with torch.no_grad():\n    $b",
    *["with suppress(IndexError, RuntimeError):\n    $failing"] * 2,
    "try:\n    $failing\nexcept (IndexError, RuntimeError):\n    $b",
    "try:\n    $b\nfinally:\n    self.seen($v)",
    "match flags:\n    case [True, *_] if $c:\n        $b\n    case _:\n        $b",
]
_VARIABLES = "pqrs"
_START = "p, q, r, s, w = a, b, a * 0.5, b * 0.5, a\ngate, cos, sin, flags = self.context"


class Drawer:
    def __init__(self, seed, writes):
        self._random = random.Random(seed)
        self._statements = SIMPLE + WRITES * writes
        self._expressions = STEPS * 2 + EXPRESSIONS

    def source(self):
        helper = self._function("helper(self, a, b, *others, scale=2, **keywords)", "$e", 1)
        self._expressions = self._expressions + HELPERS * 2
        forward = self._function("forward(self, a, b)", "self.norm($v + $v), $v, $e", 2)
        return HEADER.format(package=__package__) + _indented(f"{helper}\n\n{forward}", 4) + "\n"

    def _function(self, signature, result, depth):
        body = [_START, *(self._statement(depth, []) for _ in range(depth + 1))]
        body.append(self._filled(f"return {result}", 1, []))
        return f"def {signature}:\n" + _indented("\n".join(body), 4)

    def _statement(self, depth, exits):
        kinds = [self._statements, *[FUSIONS, COMPOUND] * (depth > 0), *[exits] * bool(exits)]
        return self._filled(self._random.choice(self._random.choice(kinds)), depth, exits)

    def _filled(self, template, depth, exits):
        choose = self._random.choice
        template = template.replace("$t", choose(_VARIABLES))

        def fill(match):
            indent, kind = match[1] or "", match[2]
            if kind == "v":
                return indent + choose(_VARIABLES)
            if kind in "ec":
                options = self._expressions if kind == "e" else CONDITIONS
                leaves = ["$v"] if kind == "e" else CONDITIONS[:6]
                chosen = choose(options if depth >= 0 and self._random.random() < 0.7 else leaves)
                is_operation = kind == "e" and chosen != "$v"
                text = self._filled(chosen, min(depth, 1) - 1, [])
                return indent + (f"({text})" if is_operation else text)
            more = {"loop": JUMPS, "failing": ERRORS}.get(kind, [])
            count = 1 if kind == "s" else choose([1, 2])
            inner = depth - choose([0, 1, 1])
            block = [self._statement(inner, exits + more) for _ in range(count)]
            return _indented("\n".join(block), len(indent))

        return re.sub(r"(^ +)?\$(loop|failing|[vecbs])", fill, template, flags=re.MULTILINE)


def _indented(text, width):
    return "\n".join(" " * width + line for line in text.splitlines())
