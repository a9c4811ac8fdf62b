PLAIN_VALUES: dict[str, list[str]] = {}
