"""Settings: frozen dataclasses, filled from YAML files and key=value overrides."""
