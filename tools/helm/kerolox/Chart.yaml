apiVersion: v2
name: kerolox
description: A message broker for stock Apache RocketMQ clients that syncs every message to disk
type: application
version: 0.2.0
appVersion: 0.2.0
# The pause before a pod stops is a `sleep` hook, because the image has no shell.
kubeVersion: ">=1.30.0-0"
keywords: [rocketmq, broker, messaging]
