# Unit tests of the alert rules, for `promtool test rules`. A series has one value a minute, and `1x9` is ten ones.
#
# Most checks list all the alerts that are firing, so each also shows that no other rule fires.
rule_files: [../../tools/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy cluster goes through a failover and a rolling restart, and a consumer is redeployed
    interval: 1m
    input_series:
      # The primary a dies at minute 10. Then b and c are each away for four minutes, and catch up for three.
      - {series: 'up{job="kerolox", instance="a"}', values: 1x9 0x3 1x46}
      - {series: 'up{job="kerolox", instance="b"}', values: 1x19 0x3 1x36}
      - {series: 'up{job="kerolox", instance="c"}', values: 1x29 0x3 1x26}
      - {series: 'kerolox_node{job="kerolox", instance="a", broker="x", version="1"}', values: 1x9 stale}
      - {series: 'kerolox_node{job="kerolox", instance="a", broker="x", version="2"}', values: _x14 1x46}
      - {series: 'kerolox_uptime_seconds{job="kerolox", instance="a"}', values: 9000+60x9 stale _x3 0+60x46}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="a"}', values: 1x9 stale _x3 0 1x45}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="b"}', values: 1x9 0 1x8 stale _x3 0 1x35}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="c"}', values: 1x9 0 1x18 stale _x3 0 1x25}
      - {series: 'kerolox_replication_writable{job="kerolox", instance="b", broker="x"}', values: 1x9 0 1x8 stale _x3 0 1x35}
      - {series: 'kerolox_replication_writable{job="kerolox", instance="c", broker="x"}', values: 1x9 0 1x8 0 1x8 stale _x3 0 1x25}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="c", broker="x", peer="a"}', values: 1x9 0x3 1x15 stale _x3 1x26}
      - {series: 'kerolox_cluster_problem{job="kerolox", instance="c", kind="node_down", peer="a"}', values: stale _x9 1x3 stale _x15 stale _x3 stale _x26}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="a", broker="x", peer="b"}', values: 1x9 stale _x3 1x5 0x3 1x36}
      - {series: 'kerolox_cluster_problem{job="kerolox", instance="a", kind="node_down", peer="b"}', values: stale _x9 stale _x3 stale _x5 1x3 stale _x36}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="a", broker="x", peer="c"}', values: 1x9 stale _x3 1x15 0x3 1x26}
      - {series: 'kerolox_cluster_problem{job="kerolox", instance="a", kind="node_down", peer="c"}', values: stale _x9 stale _x3 stale _x15 1x3 stale _x26}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="c", broker="x", peer="a"}', values: 1x9 0x6 1x12 stale _x3 1x26}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="a", broker="x", peer="b"}', values: 1x9 stale _x3 1x5 0x6 1x33}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="a", broker="x", peer="c"}', values: 1x9 stale _x3 1x15 0x6 1x23}
      - {series: 'kerolox_log_failed{job="kerolox", instance="a"}', values: 0x9 stale}
      - {series: 'kerolox_shards_stalled{job="kerolox", instance="a"}', values: 0x60}
      - {series: 'kerolox_disk_stalled{job="kerolox", instance="a"}', values: 0x60}
      - {series: 'kerolox_damaged_files{job="kerolox", instance="a"}', values: 0x60}
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="a"}', values: 0x9 stale _x3 0x46}
      - {series: 'kerolox_offset_commits_dropped_total{job="kerolox", instance="a"}', values: 0x9 stale}
      - {series: 'kerolox_offset_commits_dropped_total{job="kerolox", instance="b"}', values: _x11 0x8 stale}
      - {series: 'kerolox_group_fault{job="kerolox", instance="c", group="g", kind="different_subscriptions"}', values: _x40 1x14 stale}
    promql_expr_test:
      - &never_fired {expr: 'count_over_time(ALERTS{alertstate="firing"}[1d])', eval_time: 60m, exp_samples: []}

  - name: troubles that pass by themselves
    interval: 1m
    input_series:
      - {series: 'kerolox_node{job="kerolox", instance="a", broker="x"}', values: 1x60}
      - {series: 'kerolox_shards_stalled{job="kerolox", instance="a"}', values: 0 1 0x58}
      - {series: 'kerolox_disk_stalled{job="kerolox", instance="a"}', values: 0 1 0x58}
      - {series: 'kerolox_log_failed{job="kerolox", instance="a"}', values: 0 1 0x58}
      - {series: 'kerolox_damaged_files{job="kerolox", instance="a"}', values: 0 1x5 0x53}
      - {series: 'kerolox_tier_problem{job="kerolox", instance="a", kind="tier_behind"}', values: 1x5 stale}
      - {series: 'kerolox_tier_problem{job="kerolox", instance="a", kind="tier_shared"}', values: 1x30 stale}
    promql_expr_test: [*never_fired]

  - name: a node is down, whatever its job is called, and other targets are none of our business
    interval: 1m
    input_series:
      - {series: 'up{job="mq-kerolox-peers", instance="never-up"}', values: 0x60}
      - {series: 'up{job="pods", instance="a"}', values: 1 0x59}
      - {series: 'kerolox_node{job="pods", instance="a", broker="x"}', values: 1 stale}
      - {series: 'up{job="pods", instance="database"}', values: 1 0x59}
    promql_expr_test:
      - expr: &firing sum without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxNodeDown", severity="critical", job="mq-kerolox-peers", instance="never-up"}'}
          - {value: 1, labels: '{alertname="KeroloxNodeDown", severity="critical", job="pods", instance="a"}'}

  - name: a failed log, a stalled shard and a stalled disk
    interval: 1m
    input_series:
      - {series: 'kerolox_log_failed{job="kerolox", instance="a"}', values: 0 1 1}
      - {series: 'kerolox_shards_stalled{job="kerolox", instance="b"}', values: 0 2 2}
      - {series: 'kerolox_disk_stalled{job="kerolox", instance="c"}', values: 0 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxLogFailed", severity="critical", job="kerolox", instance="a"}'}
          - {value: 1, labels: '{alertname="KeroloxShardStalled", severity="critical", job="kerolox", instance="b"}'}
          - {value: 1, labels: '{alertname="KeroloxDiskStalled", severity="critical", job="kerolox", instance="c"}'}

  - name: disks
    interval: 1m
    input_series:
      - {series: 'kerolox_disk_free_bytes{job="kerolox", instance="full"}', values: 3000000000-100000000x26 314572800x3}
      - {series: 'kerolox_disk_size_bytes{job="kerolox", instance="full"}', values: 1e11x30}
      - {series: 'kerolox_disk_free_bytes{job="kerolox", instance="filling"}', values: 14000000000-100000000x30}
      - {series: 'kerolox_disk_size_bytes{job="kerolox", instance="filling"}', values: 1e11x30}
      - {series: 'kerolox_disk_free_bytes{job="kerolox", instance="held-by-retention"}', values: 5e9x30}
      - {series: 'kerolox_disk_size_bytes{job="kerolox", instance="held-by-retention"}', values: 1e11x30}
      - {series: 'kerolox_disk_free_bytes{job="kerolox", instance="new"}', values: 99000000000-1000000000x30}
      - {series: 'kerolox_disk_size_bytes{job="kerolox", instance="new"}', values: 1e11x30}
      - {series: 'kerolox_disk_free_bytes{job="kerolox", instance="unmeasured"}', values: 0x30}
      - {series: 'kerolox_disk_size_bytes{job="kerolox", instance="unmeasured"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxDiskAlmostFull", severity="critical", job="kerolox", instance="full"}'}
          - {value: 1, labels: '{alertname="KeroloxDiskFilling", severity="warning", job="kerolox", instance="filling"}'}
    alert_rule_test:
      - alertname: KeroloxDiskAlmostFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: kerolox, instance: full}
            exp_annotations:
              summary: full has only 300MiB of disk left, and a full disk refuses sends.
              description: >-
                Enlarge the volume, or lower the retention with `kerolox broker update`. With a tier, check that uploads
                succeed, because nothing leaves the disk before it is uploaded.

  - name: damage on every member is one alert, also while a member is upgraded
    interval: 1m
    input_series:
      - {series: 'kerolox_node{job="kerolox", instance="a", cluster="DefaultCluster", broker="x", version="1"}', values: 1x7}
      - {series: 'kerolox_node{job="kerolox", instance="a", cluster="DefaultCluster", broker="x", version="2"}', values: _x8 1x2}
      - {series: 'kerolox_node{job="kerolox", instance="b", cluster="DefaultCluster", broker="x", version="1"}', values: 1x10}
      - {series: 'kerolox_node{job="kerolox", instance="c", cluster="DefaultCluster", broker="x", version="1"}', values: 1x10}
      - {series: 'kerolox_node{job="kerolox", instance="d", cluster="DefaultCluster", broker="y", version="1"}', values: 1x10}
      - {series: 'kerolox_damaged_files{job="kerolox", instance="a"}', values: 1x10}
      - {series: 'kerolox_damaged_files{job="kerolox", instance="b"}', values: 1x10}
      - {series: 'kerolox_damaged_files{job="kerolox", instance="c"}', values: 1x10}
      - {series: 'kerolox_damaged_files{job="kerolox", instance="d"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxFilesDamaged", severity="critical", job="kerolox", broker="x"}'}

  - name: a counter alerts when it rises or appears above zero, and not for an old count
    interval: 1m
    input_series:
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="rises"}', values: 0x39 1x20}
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="appears"}', values: _x40 1x20}
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="same-after-restart"}', values: 1x60}
      - {series: 'kerolox_uptime_seconds{job="kerolox", instance="same-after-restart"}', values: 9000+60x39 0+60x20}
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="old"}', values: 1x60}
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="gap"}', values: 1x9 stale _x29 1x20}
      - {series: 'kerolox_mended_files_total{job="kerolox", instance="reset"}', values: 1x39 0x20}
      - {series: 'kerolox_offset_commits_dropped_total{job="kerolox", instance="rises"}', values: 0x39 7x20}
      - {series: 'kerolox_offset_commits_dropped_total{job="kerolox", instance="appears"}', values: _x40 7x20}
      - {series: 'kerolox_offset_commits_dropped_total{job="kerolox", instance="gap"}', values: 7x9 stale _x29 7x20}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="a", group="rises", topic="t"}', values: 5x39 9x20}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="a", group="appears", topic="t"}', values: _x40 5x20}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="d", group="appears", topic="t"}', values: _x40 6x20}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="a", group="returns-lower", topic="t"}', values: 9x9 stale _x29 5x20}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="a", group="then-fails-over", topic="t"}', values: 5x39 9 stale}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="a", group="seen-once", topic="t"}', values: _x40 5 stale}
      - {series: 'kerolox_group_expired_unread_messages_total{job="kerolox", instance="a", group="gap", topic="t"}', values: 5x9 stale _x29 5x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 39m, exp_samples: []}
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxFilesMended", severity="warning", job="kerolox", instance="rises"}'}
          - {value: 1, labels: '{alertname="KeroloxFilesMended", severity="warning", job="kerolox", instance="appears"}'}
          - {value: 1, labels: '{alertname="KeroloxFilesMended", severity="warning", job="kerolox", instance="same-after-restart"}'}
          - {value: 1, labels: '{alertname="KeroloxOffsetCommitsDropped", severity="warning", job="kerolox", instance="rises"}'}
          - {value: 1, labels: '{alertname="KeroloxOffsetCommitsDropped", severity="warning", job="kerolox", instance="appears"}'}
          - {value: 1, labels: '{alertname="KeroloxMessagesExpiredUnread", severity="warning", job="kerolox", group="rises", topic="t"}'}
          - {value: 1, labels: '{alertname="KeroloxMessagesExpiredUnread", severity="warning", job="kerolox", group="appears", topic="t"}'}
          - {value: 1, labels: '{alertname="KeroloxMessagesExpiredUnread", severity="warning", job="kerolox", group="returns-lower", topic="t"}'}
          - {value: 1, labels: '{alertname="KeroloxMessagesExpiredUnread", severity="warning", job="kerolox", group="then-fails-over", topic="t"}'}
          - {value: 1, labels: '{alertname="KeroloxMessagesExpiredUnread", severity="warning", job="kerolox", group="seen-once", topic="t"}'}
      - {expr: *firing, eval_time: 56m, exp_samples: []}

  - name: an outage of the store is one alert, and a shared tier is another
    interval: 1m
    input_series:
      - {series: 'kerolox_tier_problem{job="kerolox", instance="a", kind="tier_unreachable"}', values: 1x60}
      - {series: 'kerolox_tier_problem{job="kerolox", instance="a", kind="tier_upload_failed"}', values: 1x60}
      - {series: 'kerolox_tier_problem{job="kerolox", instance="d", kind="tier_shared"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxTierFailing", severity="warning", job="kerolox", instance="a"}'}
          - {value: 1, labels: '{alertname="KeroloxTierShared", severity="warning", job="kerolox", instance="d"}'}

  - name: a cluster without a quorum alerts once, and a healthy one in another namespace does not hide it
    interval: 1m
    input_series:
      - {series: 'kerolox_controller_has_quorum{namespace="bad", job="kerolox", instance="a"}', values: 0x20}
      - {series: 'kerolox_controller_has_quorum{namespace="bad", job="kerolox", instance="b"}', values: 0x20}
      - {series: 'kerolox_replication_writable{namespace="bad", job="kerolox", instance="a", broker="x"}', values: 0x20}
      - {series: 'kerolox_replication_writable{namespace="bad", job="kerolox", instance="b", broker="x"}', values: 0x20}
      - {series: 'kerolox_replication_alive{namespace="bad", job="kerolox", instance="a", broker="x", peer="b"}', values: 0x20}
      - {series: 'kerolox_cluster_problem{namespace="bad", job="kerolox", instance="a", kind="node_down", peer="b"}', values: 1x20}
      - {series: 'kerolox_controller_has_quorum{namespace="good", job="kerolox", instance="d"}', values: 1x20}
      - {series: 'kerolox_replication_writable{namespace="good", job="kerolox", instance="d", broker="x"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxNoQuorum", severity="critical", namespace="bad", job="kerolox"}'}
          - {value: 1, labels: '{alertname="KeroloxSendsRefused", severity="critical", namespace="bad", job="kerolox", broker="x"}'}

  - name: the outdated view of a node that is cut off neither raises an alert nor hides one
    interval: 1m
    input_series:
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="a"}', values: 0x20}
      - {series: 'kerolox_replication_writable{job="kerolox", instance="a", broker="x"}', values: 1x20}
      - {series: 'kerolox_replication_writable{job="kerolox", instance="a", broker="y"}', values: 0x20}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="a", broker="x", peer="a"}', values: 1x20}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="a", broker="x", peer="a"}', values: 0x20}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="b"}', values: 1x20}
      - {series: 'kerolox_replication_writable{job="kerolox", instance="b", broker="x"}', values: 0x20}
      - {series: 'kerolox_replication_writable{job="kerolox", instance="b", broker="y"}', values: 1x20}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="b", broker="x", peer="a"}', values: 0x20}
      - {series: 'kerolox_cluster_problem{job="kerolox", instance="b", kind="node_down", peer="a"}', values: 1x20}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="b", broker="x", peer="a"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxNodeCutOff", severity="warning", job="kerolox", instance="a"}'}
          - {value: 1, labels: '{alertname="KeroloxSendsRefused", severity="critical", job="kerolox", broker="x"}'}

  - name: a dead member is one alert, whether or not it is still a target
    interval: 1m
    input_series:
      - {series: 'up{job="kerolox", instance="a"}', values: 0x20 stale}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="b"}', values: 1x30}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="c"}', values: 1x30}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="b", broker="x", peer="a"}', values: 0x30}
      - {series: 'kerolox_cluster_problem{job="kerolox", instance="b", kind="node_down", peer="a"}', values: 1x30}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="c", broker="x", peer="a"}', values: 0x30}
      - {series: 'kerolox_cluster_problem{job="kerolox", instance="c", kind="node_down", peer="a"}', values: 1x30}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="b", broker="x", peer="a"}', values: 0x30}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="c", broker="x", peer="a"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxNodeDown", severity="critical", job="kerolox", instance="a"}'}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxMemberMissing", severity="critical", job="kerolox", peer="a"}'}

  - name: a replica that stays out of sync is one alert
    interval: 1m
    input_series:
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="a"}', values: 1x15}
      - {series: 'kerolox_controller_has_quorum{job="kerolox", instance="b"}', values: 1x15}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="a", broker="x", peer="c"}', values: 1x15}
      - {series: 'kerolox_replication_alive{job="kerolox", instance="b", broker="x", peer="c"}', values: 1x15}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="a", broker="x", peer="c"}', values: 0x15}
      - {series: 'kerolox_replication_in_sync{job="kerolox", instance="b", broker="x", peer="c"}', values: 0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {value: 1, labels: '{alertname="KeroloxReplicaOutOfSync", severity="warning", job="kerolox", broker="x", peer="c"}'}

  - name: a fault that two broker groups report is one alert, with the remedy for its kind
    interval: 1m
    input_series:
      - {series: 'kerolox_group_fault{job="kerolox", instance="a", group="g", kind="different_subscriptions"}', values: 1x20}
      - {series: 'kerolox_group_fault{job="kerolox", instance="d", group="g", kind="different_subscriptions"}', values: 1x20}
      - {series: 'kerolox_group_fault{job="kerolox", instance="a", group="h", kind="shared_client_id"}', values: 1x20}
      - {series: 'kerolox_group_fault{job="kerolox", instance="a", group="i", kind="unpulled_backlog"}', values: 1x20}
    alert_rule_test:
      - alertname: KeroloxConsumerGroupFault
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kerolox, group: g, kind: different_subscriptions}
            exp_annotations:
              summary: The consumer group g has members that ask for different topics or filters.
              description: Run `kerolox group describe g`. Finish the deployment, or give each subscription its own group.
          - exp_labels: {severity: warning, job: kerolox, group: h, kind: shared_client_id}
            exp_annotations:
              summary: The consumer group h has two members with the same client id.
              description: Run `kerolox group describe h`. Give each member its own instance name.
          - exp_labels: {severity: warning, job: kerolox, group: i, kind: unpulled_backlog}
            exp_annotations:
              summary: The consumer group i has a queue with messages that none of its members pulls.
              description: Run `kerolox group describe i`. Look for a stuck consumer or a stale route.
