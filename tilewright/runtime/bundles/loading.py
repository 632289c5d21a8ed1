"""Pickles of bundles name `Bundle` by this path, so it must stay."""

from tilewright.runtime.aot.bundles.loading import Bundle as Bundle
