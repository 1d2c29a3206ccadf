"""The network, written for one device."""
