"""Prints docs/settings.md from the declarations in squad_job.config."""

from dataclasses import fields

from squad_job.config import GROUPS
from squad_job.flags import shown_default

print("""\
# Settings

Generated from `squad_job/config.py`. Dashes and underscores both work, and a boolean flag takes an optional value.
`--fp16`, `--bf16` and `--skip_amp` (fp32) are short for `--precision`. `--config FILE` reads the same names from YAML
or JSON.""")
for group in GROUPS:
    print(f"\n## {group.__doc__}\n\n| Flag | Default | Meaning |\n|---|---|---|")
    for setting in fields(group):
        names = ", ".join(f"`--{name}`" for name in (setting.name, *setting.metadata["aliases"]))
        choices = ", ".join(f"`{choice}`" for choice in setting.metadata["choices"])
        print(f"| {names} | {shown_default(setting)} | {setting.metadata['help']}{choices and f' One of {choices}.'} |")
