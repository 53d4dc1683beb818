from fusewright.comparing import sides, timer


def keep_it_brief(monkeypatch):
    """Leaves out what only steadies the times, which no test reads."""
    for name, value in {"MOST_ROUNDS": 3, "FEWEST_ROUNDS": 3, "MOST_REPEATS": 1, "TRACES": 1}.items():
        monkeypatch.setattr(timer, name, value)
    monkeypatch.setattr(sides, "start_up", lambda setup, device: None)
