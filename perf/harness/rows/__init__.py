"""The measurements. Each takes a `Rig`, and fills in a `Row`."""
