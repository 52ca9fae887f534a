"""The one place that names the release."""

VERSION = "0.2.0"
