"""How training is protected. Each mechanism builds its plan, its transforms and its statement."""
