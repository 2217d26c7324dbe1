"""Keeping the store from growing for ever: the policy, gc, the quota and purge."""

from cowfs.retention.quota import quota_room

__all__ = ["quota_room"]
