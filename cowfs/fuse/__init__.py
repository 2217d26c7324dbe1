"""The driver that speaks the kernel's FUSE protocol."""
