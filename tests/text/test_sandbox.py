"""A hostile chat template is stopped before it takes much time or memory."""

import tracemalloc

import pytest

from stretto import StrettoError
from stretto.text import sandbox_meter
from stretto.text.template import ChatTemplate
from tests.support.tool_calls import tokenizer_with


def render(source):
    return ChatTemplate(tokenizer_with(source).vocabulary).render(
        [{"role": "user", "content": "Hi"}]
    )


def doubled(start, step, end=""):
    loop = f"{{% for _ in range(99999) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{end}"


SPIN = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
WIDE = 10**8
HOSTILE = {
    "roles must alternate": ["{{ raise_exception('roles must alternate') }}"],
    "unsafe": ["{{ messages.__class__.__mro__ }}", "{{ big.expandtabs(999) }}"],
    "does not parse": ["{% if %}", "{{ " + "(" * 999, "{{ " + "9" * 5000 + " }}", "{{ 1|pprint }}"],
    "longer than": ["{{ 1 }}" * 99999],
    "recursion": ["{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"],
    "Range too big": ["{{ range(10**9) | list }}"],
    "from a value": [f"{{{{ '{{:{{}}}}'.format(1, {WIDE}) }}}}"],
    "bits": ["{{ 9**(9**9) }}", "{{ ('f' * 9999) | int(base=16) }}", doubled(3, "n.x * n.x")],
    "ran for": [
        SPIN.replace("BODY", ""),
        "{% macro m(n) %}{% if n and m(n - 1) == m(n - 1) %}{% endif %}{% endmacro %}{{ m(50) }}",
        "{% for a in range(60000) %}{% if 'ab' in big %}{% endif %}{% endfor %}",
    ],
    "of memory": [
        "".join(f"{{% set v{n} = big[{n}:] %}}" for n in range(400)),
        doubled(0, "namespace(before=n.x, text=big.upper())"),
    ],
    "characters": [
        *(doubled("'x'", step) for step in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "(n.x,)")),
        *(doubled("'x'", step) for step in ("{1: n.x, 2: n.x}", "cycler(n.x, n.x).items")),
        SPIN.replace("BODY", "{{ big }}"),
        "{% set s %}" + SPIN.replace("BODY", "x") + "{% endset %}",
        "{% set s %}{% for a in range(999) %}{{ big }}{% endfor %}{% endset %}",
        "{% macro m() %}{{ m(varargs, varargs) }}{% endmacro %}{{ m() }}",
        *(
            f"{{{{ {value} }}}}"
            for value in (
                *("'x' * 10**12", "[big] * 999", "big | list", "cycler(*big)", "big.split('a')"),
                *("range(999) | join(big)", "big.join(['a'] * 999)", "big | join('x' * 999)"),
                *("big | replace('a', 'b' * 999)", "big.replace('', 'b' * 999)"),
                *("big | replace(new='b' * 999, old='a')", "big.strip('b' * 9999 + 'a')"),
                *(f"'%{WIDE}d' % 1", f"'%*d' % ({WIDE}, 1)", f"'%(a){WIDE}d' | format(a=1)"),
                *(f"'{{:{WIDE}}}'.format(1)", "('{0}' * 999).format(big)", f"'a'.zfill({WIDE})"),
                *(f"'a' | center({WIDE})", "('\n' * 999) | indent(big)", f"[1] | batch({WIDE}, 0)"),
                *(f"[1] | slice({WIDE})", f"1.5 | round({WIDE}, 'ceil')", "big.rfind('ab' * 999)"),
                *(
                    f"[1] | tojson(indent={WIDE})",
                    "range(999) | list | tojson(separators=(big, ''))",
                ),
                *(
                    "([''] * 999) | map('default', big, true) | join",
                    "([[1]] * 9999) | sum(start=[])",
                ),
                *(f"'%{WIDE}d' is odd", "([{}] * 999) | groupby('a', default=big)"),
                "([namespace(a=big)] * 999) | join(attribute='a')",
                "('{0.a}' * 999).format(namespace(a=big))",
                f"strftime_now('%{WIDE}Y')",
            )
        ),
    ],
}


@pytest.mark.parametrize(
    ("said", "source"),
    [(said, source) for said, sources in HOSTILE.items() for source in sources],
    ids=lambda text: text[:60],
)
def test_a_template_is_stopped_before_it_takes_much_memory(said, source, monkeypatch):
    monkeypatch.setattr(sandbox_meter, "MAX_CHARACTERS", 1 << 20)
    monkeypatch.setattr(sandbox_meter, "MAX_BYTES", 4 << 20)
    monkeypatch.setattr(sandbox_meter, "MAX_SECONDS", 0.05 if said == "ran for" else 60)
    tracemalloc.start()
    try:
        with pytest.raises(StrettoError, match=said):
            render("{% set big = 'a' * 200000 %}" + source)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_what_a_template_has_dropped_is_not_held_against_it(monkeypatch):
    monkeypatch.setattr(sandbox_meter, "MAX_BYTES", 4 << 20)
    loop = "{% for _ in range(999) %}{% set n.x = [n.x[0] ~ 'a' * 99] %}{% endfor %}"
    assert render("{{ cycler(1, 2).next() }}{{ '%s|%03d' % ('a', 7) }}") == "1a|007"
    assert render("{% set n = namespace(x=['']) %}" + loop + "{{ n.x[0] | length }}") == "98901"
