"""Turns what Yosys writes into a file that drops into a design: titled, lint-clean, free of X."""

import re

from amaranth import Module
from amaranth.back import verilog

import qiattn
from qiattn.errors import InputError

_LONGEST_NAME = 64
#: What `verilator -Wall` may say, and why each is harmless.
_WAIVED = {
    "WIDTHEXPAND": "Amaranth fixes each width, and Yosys leaves the extension to Verilog's rules",
    "WIDTHTRUNC": "and the cut too",
    "UNUSEDSIGNAL": "every signal keeps a named wire for waveforms, and fixed point drops low bits",
    "PROCASSINIT": "every register has a power-up value, as an FPGA's do",
    "DECLFILENAME": "all the modules are in one file",
    "ASCRANGE": "a signal of no bits, such as the lane number of a one-lane core, is [-1:0]",
    "CASEINCOMPLETE": "a signal gets its default before a case, so no latch is made",
    "UNSIGNED": "code that is written once for all lanes compares the first lane's number, 0",
}

# Yosys's own first line names the machine that Yosys was built on.
_BANNER = re.compile(r"\A/\*.*\*/\n+")
_CLEARED_RAM = re.compile(
    r"  initial begin\n(?:    (?P<ram>\S+ ?)\[(?P<last>\d+)\] = \d+'h0+;\n)+  end\n"
)
_READ_PORT = re.compile(r"^  reg (?:\[\d+:0\] )?(_\d+_);\n", re.MULTILINE)
# An `always @*` block reads this register, so that a change in it runs them all once. Those that
# are one assignment do not.
_STARTER = re.compile(r"^  reg (\\\$auto\$verilog_backend\S+ ) = 0;\n", re.MULTILINE)
_UNSTARTED = re.compile(r"^  always @\*\n    (.*;)\n", re.MULTILINE)
# Amaranth names an array's element ``\data[3]``. Yosys can mistake that for a bit of ``data``.
_ESCAPED_NAME, _NO_BRACKETS = re.compile(r"\\\S+"), str.maketrans("[", ".", "]")


def check_name(name: str) -> None:
    """Refuse what cannot name a module in Verilog and a constant in C."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or len(name) > _LONGEST_NAME:
        raise InputError(
            f"a name is a letter and then letters, digits and _, {_LONGEST_NAME} at most, "
            f"not {name!r}"
        )
    # Yosys knows the keywords, and escapes them.
    if f"module {name}(" not in verilog.convert(Module(), name=name, ports=[]):
        raise InputError(f"{name} is a keyword of Verilog or SystemVerilog: choose another name")


def finished(text: str, title: str, command: str) -> str:
    """The whole file."""
    # No result depends on what a memory starts with. But an unknown word spreads through
    # arithmetic that ignores it, so a simulator with four states gets zeros.
    text = _CLEARED_RAM.sub(lambda ram: _in_four_states(_clearing(ram)), _BANNER.sub("", text))
    text = _READ_PORT.sub(lambda port: port[0] + _in_four_states(f"initial {port[1]} = 0;"), text)
    # In SystemVerilog, the value in a declaration is not a change.
    text = _STARTER.sub(lambda reg: reg[0] + _in_four_states(f"initial {reg[1]}<= 1;"), text)
    text = _UNSTARTED.sub(lambda line: line[0] + _in_four_states(f"initial #0 {line[1]}"), text)
    head = [
        "// SPDX-License-Identifier: Apache-2.0",
        f"// qiattn {qiattn.__version__}, {title}",
        f"// Generated, so do not edit it: {command}",
        "",
        "`ifndef SYNTHESIS\n`ifndef VERILATOR\n`define QIATTN_FOUR_STATES\n`endif\n`endif",
        "/* verilator lint_save */",
        *(f"/* verilator lint_off {rule} */ // {why}" for rule, why in _WAIVED.items()),
    ]
    text = _ESCAPED_NAME.sub(lambda name: name[0].translate(_NO_BRACKETS), text)
    return "\n".join([*head, "", text + "/* verilator lint_restore */", ""])


def _clearing(ram: re.Match[str]) -> str:
    """A loop in place of a line for each word, which would be most of the file."""
    loop = f"for (i = 0; i <= {ram['last']}; i = i + 1) {ram['ram']}[i] = 0;"
    return f"initial begin : clear{ram.start()} integer i; {loop} end"


def _in_four_states(statement: str) -> str:
    return f"`ifdef QIATTN_FOUR_STATES\n  {statement}\n`endif\n"
