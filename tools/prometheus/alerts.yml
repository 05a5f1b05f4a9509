# Prometheus alert rules for Kerolox. docs/guides/monitoring.md says how to load them, and tests/monitoring/run tests them.
#
# Scrape each Kerolox cluster as a job of its own, at least once a minute. Every node reports the state of its whole
# cluster, so the rules merge those reports `by (cluster, namespace, job)`. Only `job` has to exist.
groups:
  - name: kerolox-nodes
    rules:
      # `up` does not say what a target is. So a node is known by its job's name, or by its metrics of the last day.
      - alert: KeroloxNodeDown
        expr: |
          up{job=~".*kerolox.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(kerolox_node[1d]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the node {{ $labels.instance }}.
          description: >-
            Start the node, and read its log to learn why it stopped. If it is running, check --http-listen and the
            token that Prometheus sends.

      - alert: KeroloxLogFailed
        expr: kerolox_log_failed == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A write or a sync has failed on {{ $labels.instance }}, so the broker refuses all sends.
          description: Look for the cause in the broker's log and in dmesg, fix the disk, and restart the broker.

      - alert: KeroloxShardStalled
        expr: kerolox_shards_stalled > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A shard thread on {{ $labels.instance }} has stopped, so its queues and connections are not served.
          description: Check whether the machine is short of CPU or is swapping. If it is not, restart the broker.

      - alert: KeroloxDiskStalled
        expr: kerolox_disk_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.instance }} has stopped finishing writes, so the node stores nothing.
          description: >-
            Look at dmesg and at the volume. The node goes on by itself if the disk answers again. In a cluster, you can
            also start it on an empty disk.

      # The limit is four segments of the default size. Raise it if you have raised --segment-size.
      # A size of 0 means that the disk has not been measured yet.
      - alert: KeroloxDiskAlmostFull
        expr: kerolox_disk_free_bytes < 4 * 128 * 1024 * 1024 and kerolox_disk_size_bytes > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has only {{ $value | humanize1024 }}B of disk left, and a full disk refuses sends."
          description: >-
            Enlarge the volume, or lower the retention with `kerolox broker update`. With a tier, check that uploads
            succeed, because nothing leaves the disk before it is uploaded.

      # A disk that retention holds at a high level is healthy, so this also asks whether the free space is falling.
      - alert: KeroloxDiskFilling
        expr: |
          kerolox_disk_free_bytes >= 4 * 128 * 1024 * 1024
          and kerolox_disk_free_bytes < 0.15 * kerolox_disk_size_bytes
          and predict_linear(kerolox_disk_free_bytes[1h], 4 * 3600) < 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: At its present rate, the disk of {{ $labels.instance }} will be full within four hours.
          description: >-
            Enlarge the volume, or limit the log with --retention-size. With a tier, check that uploads succeed.

  - name: kerolox-storage
    rules:
      # Damage that no member can mend is reported by every member, so there is one alert for each broker group.
      - alert: KeroloxFilesDamaged
        expr: |
          count by (cluster, namespace, job, broker) (
            (kerolox_damaged_files > 0)
            * on (job, instance) group_left (broker) group by (job, instance, broker) (kerolox_node)
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.broker }} has damaged files that it cannot mend, so some messages may be unreadable."
          description: >-
            Each node's console and log name its files. In a cluster, bring back a member that has them whole. On a
            standalone broker, restore them from a backup or run `kerolox log repair`. A .suspect file that a power cut
            has left counts until you delete it.

      # increase() misses a series that is above zero when it first appears. The second term catches that: the count is
      # not the last one that was seen before the window. Looking back an hour keeps a gap in the scrapes from passing
      # for a new series. The third term catches a node that mends as many files at its start as in its last run.
      - alert: KeroloxFilesMended
        expr: |
          increase(kerolox_mended_files_total[15m]) > 0
          or (
            max_over_time(kerolox_mended_files_total[15m]) > 0
            unless max_over_time(kerolox_mended_files_total[15m])
              == last_over_time(kerolox_mended_files_total[1h] offset 15m)
          )
          or (kerolox_mended_files_total > 0 and kerolox_uptime_seconds < 15 * 60)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has found a damaged file and has mended it."
          description: >-
            Nothing is lost. Unless the machine has just lost power, its disk may be failing: read the node's log, dmesg
            and the disk's SMART data.

      # One outage of the store shows as several kinds of problem.
      - alert: KeroloxTierFailing
        expr: count without (kind) (kerolox_tier_problem{kind!="tier_shared"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The tier of {{ $labels.instance }} is failing or is behind, so the disk may fill and old messages may be unreadable.
          description: >-
            Run `kerolox doctor`, which names the problem. Check the store, its free space, --tier-url and the AWS_*
            variables. The broker keeps trying.

      - alert: KeroloxTierShared
        expr: count without (kind) (kerolox_tier_problem{kind="tier_shared"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Another copy of the log of {{ $labels.instance }} uses the same tier, so nothing there is deleted.
          description: >-
            This is expected for seven days after a restore. If the other copy is gone for good, delete the object that
            `kerolox doctor` names.

  # A node that knows no leader has an outdated view of the others. So where it matters, these rules believe only the
  # nodes that know one.
  - name: kerolox-cluster
    rules:
      - alert: KeroloxNoQuorum
        expr: max by (cluster, namespace, job) (kerolox_controller_has_quorum) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The controller of {{ $labels.job }} has no quorum, so no broker group can fail over or drop a dead replica.
          description: >-
            Start a majority of the voters, and let them reach each other's peer ports. `kerolox cluster status` shows
            which are missing.

      - alert: KeroloxSendsRefused
        expr: |
          (
            max by (cluster, namespace, job, broker) (kerolox_replication_writable and on (job, instance) kerolox_controller_has_quorum == 1)
            or max by (cluster, namespace, job, broker) (kerolox_replication_writable)
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.broker }} takes no sends, because it has no primary or too few copies in sync."
          description: Run `kerolox cluster status`, start the members that are down, and let them catch up.

      - alert: KeroloxNodeCutOff
        expr: |
          kerolox_controller_has_quorum == 0
          and on (cluster, namespace, job) kerolox_controller_has_quorum == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is running, but does not hear from the controller's leader as the other nodes do."
          description: >-
            Check the network between its peer port and the voters', and that it has the same --peers, cluster name and
            peer secret as they do.

      # This is for a member that is no target of Prometheus, such as a pod that cannot be scheduled. It gives way to
      # KeroloxNodeDown and KeroloxNodeCutOff, which would report the same node under another name.
      - alert: KeroloxMemberMissing
        expr: |
          max by (cluster, namespace, job, peer) (kerolox_cluster_problem{kind="node_down"} and on (job, instance) kerolox_controller_has_quorum == 1)
          unless on (cluster, namespace, job) (up == 0 or kerolox_controller_has_quorum == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The controller gets no reports from {{ $labels.peer }}.
          description: >-
            Start that node, or let it reach the voters' peer ports. If it is a voter that is gone for good, run
            `kerolox cluster replace-voter`.

      - alert: KeroloxReplicaOutOfSync
        expr: |
          max by (cluster, namespace, job, broker, peer) (
            (kerolox_replication_in_sync and kerolox_replication_alive == 1)
            and on (job, instance) kerolox_controller_has_quorum == 1
          ) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.peer }} of {{ $labels.broker }} is running but is not in sync, so it cannot take over.
          description: >-
            Stop no other member until it has caught up. If its lag in `kerolox cluster status` does not fall, check its
            link and its disk, and read its log.

  # Each broker group of a topic reports the same consumer group, so these rules merge them too.
  - name: kerolox-consumers
    rules:
      # Subscriptions differ during each rolling deployment of a consumer, which `for` has to outlast.
      - alert: KeroloxConsumerGroupFault
        expr: max by (cluster, namespace, job, group, kind) (kerolox_group_fault)
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            The consumer group {{ $labels.group }} has
            {{ if eq $labels.kind "different_subscriptions" }}members that ask for different topics or filters.
            {{- else if eq $labels.kind "shared_client_id" }}two members with the same client id.
            {{- else if eq $labels.kind "unpulled_backlog" }}a queue with messages that none of its members pulls.
            {{- else }}the fault {{ $labels.kind }}.{{ end }}
          description: >-
            Run `kerolox group describe {{ $labels.group }}`.
            {{ if eq $labels.kind "different_subscriptions" }}Finish the deployment, or give each subscription its own group.
            {{- else if eq $labels.kind "shared_client_id" }}Give each member its own instance name.
            {{- else }}Look for a stuck consumer or a stale route.{{ end }}

      # This series does not exist until messages have expired. KeroloxFilesMended explains the second term.
      - alert: KeroloxMessagesExpiredUnread
        expr: |
          group by (cluster, namespace, job, group, topic) (
            increase(kerolox_group_expired_unread_messages_total[15m]) > 0
            or (
              max_over_time(kerolox_group_expired_unread_messages_total[15m]) > 0
              unless max_over_time(kerolox_group_expired_unread_messages_total[15m])
                == last_over_time(kerolox_group_expired_unread_messages_total[1h] offset 15m)
            )
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Messages of {{ $labels.topic }} have expired before the consumer group {{ $labels.group }} read them.
          description: >-
            Start or speed up its consumers, or raise the topic's retention. If nobody uses the group any more, run
            `kerolox group delete {{ $labels.group }}`.

      # This series appears when a node becomes the primary.
      - alert: KeroloxOffsetCommitsDropped
        expr: |
          increase(kerolox_offset_commits_dropped_total[15m]) > 0
          or (
            max_over_time(kerolox_offset_commits_dropped_total[15m]) > 0
            unless max_over_time(kerolox_offset_commits_dropped_total[15m])
              == last_over_time(kerolox_offset_commits_dropped_total[1h] offset 15m)
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for more consumer offsets, so some consumer groups will get messages again."
          description: Delete the consumer groups that nobody uses, or raise --memory.
