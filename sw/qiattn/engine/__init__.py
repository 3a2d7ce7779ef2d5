"""The attention engine's definitions and its fixed-point model. docs/engine.md is its datasheet."""
