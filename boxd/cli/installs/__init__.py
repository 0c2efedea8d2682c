"""The conversations of `boxd install` and `boxd update`. The daemon decides, and these show and ask."""
