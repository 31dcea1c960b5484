"""Where arrays live: on one device, on a mesh, or on several hosts."""
