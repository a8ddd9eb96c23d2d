format_version: 1
extends: tokens_saved
