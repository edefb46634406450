"""The plugin's side in the fork server and in the ranks of marked tests."""
