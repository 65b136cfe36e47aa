import unittest
from unittest import mock

from transformers.cli import transformers as transformers_cli


class UpdateCheckTest(unittest.TestCase):
    def checks_for_update(self, version):
        with (
            mock.patch("importlib.metadata.version", return_value=version),
            mock.patch.object(transformers_cli, "check_cli_update") as check,
            mock.patch.object(transformers_cli, "app"),
        ):
            transformers_cli.main()
        return check.called

    def test_only_a_published_version_is_checked(self):
        self.assertTrue(self.checks_for_update("5.0.0"))
        self.assertFalse(self.checks_for_update("5.0.0+patched"))
