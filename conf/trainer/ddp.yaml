# Every GPU of the node.
strategy: ddp
devices: auto
