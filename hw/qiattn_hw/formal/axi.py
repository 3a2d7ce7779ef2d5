"""Checkers of the AXI handshakes, for either side of any port. Each gives rules by name."""

from typing import Any

from amaranth import Module, ResetSignal, Value

from qiattn_hw.flow.pipeline import delay_flag, register
from qiattn_hw.formal.ledger import balance


def transfer(channel: Any) -> Any:
    """Whether a beat crosses in this cycle."""
    return channel.valid & channel.ready


def stalled(channel: Any) -> Any:
    """Whether a beat is offered and refused in this cycle."""
    return channel.valid & ~channel.ready


def sender_rules(m: Module, name: str, channel: Any, *, unless: Any = 0) -> dict[str, Any]:
    """What the sender on a channel owes. A reset or ``unless`` lets it drop a waiting beat."""
    waited = delay_flag(m, stalled(channel) & (unless == 0))
    payload = Value.cast(channel.p)
    rules = {
        f"{name}: VALID stays high until READY": ~waited | channel.valid,
        f"{name}: VALID is low after a reset": ~(register(m, ResetSignal()) & channel.valid),
    }
    if len(payload):
        rules[f"{name}: a waiting payload is stable"] = ~waited | (payload == register(m, payload))
    return rules


def manager_rules(m: Module, bus: Any) -> dict[str, Any]:
    """What an AXI4-Lite manager owes."""
    return (
        sender_rules(m, "AW", bus.aw) | sender_rules(m, "W", bus.w) | sender_rules(m, "AR", bus.ar)
    )


def subordinate_rules(m: Module, bus: Any, *, outstanding: int) -> dict[str, Any]:
    """What an AXI4-Lite subordinate owes, if it takes ``outstanding`` requests at a time."""
    rules = sender_rules(m, "B", bus.b) | sender_rules(m, "R", bus.r)
    for asks, answers in (("AW", "B"), ("W", "B"), ("AR", "R")):
        request, response = getattr(bus, asks.lower()), getattr(bus, answers.lower())
        unanswered = balance(m, transfer(request), transfer(response), most=outstanding)
        rules[f"{answers}: each response follows its {asks}"] = ~response.valid | unanswered.any()
        rules[f"{answers}: no {asks} is forgotten"] = unanswered <= outstanding
    return rules
