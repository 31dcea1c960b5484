"""What the experiments share. Each folder of scripts reaches it through its own common.py."""
