"""Prints docs/settings.md from the declarations in squad_job.config."""

from dataclasses import fields

from squad_job.config.flags import shown_default
from squad_job.config.groups import GROUPS

print("""\
# Settings

This page lists every flag, and is generated from their declarations. Dashes and underscores both work. A flag that is
on or off takes an optional value, as in `--eager` or `--eager False`. `--fp16`, `--bf16` and `--skip_amp` (fp32) are
short for `--precision`. `--config FILE` reads the same names from YAML or JSON.""")
for group in GROUPS:
    print(f"\n## {group.__doc__}\n\n| Flag | Default | Meaning |\n|---|---|---|")
    for setting in fields(group):
        names = ", ".join(f"`--{name}`" for name in (setting.name, *setting.metadata["aliases"]))
        choices = ", ".join(f"`{choice}`" for choice in setting.metadata["choices"])
        print(f"| {names} | {shown_default(setting)} | {setting.metadata['help']}{choices and f' One of {choices}.'} |")
