"""An operator's numbers: goodput, work at risk, and checks of a machine."""
