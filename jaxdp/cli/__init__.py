"""The `jaxdp` command. Heavy imports wait until the flags are parsed, so that help is instant."""
