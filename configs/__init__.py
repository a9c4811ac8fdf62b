"""The packaged presets and studies, as YAML files."""
