"""The `Device` protocol, and the choice of a device. Nothing above imports `cpu` or `gpu`."""
