"""Reading the files of sd-scripts' GUIs and forks. Each tool's keys are data, in a TOML file of this folder."""
