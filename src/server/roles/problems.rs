//! Gathers what is wrong with this node, for its reports. `cluster status` and `doctor` then show it from any node.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::controller::standing::Condition;
use crate::model::Problem;
use crate::server::listen::router::Destination;
use crate::server::node::Node;

const INTERVAL: Duration = Duration::from_millis(250);

/// Returns at once on a standalone broker, which makes no reports.
pub async fn report(node: Arc<Node>) {
    let Some(controller) = &node.controller else { return };
    loop {
        let is_disk_stalled = node.watchdog.is_disk_stalled();
        controller.condition.send_replace(Condition { is_disk_stalled, problems: find(&node) });
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The gravest come first, because a report holds only a few.
fn find(node: &Node) -> Vec<Problem> {
    let mut problems = Vec::new();
    if node.watchdog.is_disk_stalled() {
        problems.push(Problem::new(
            "disk_stalled",
            "its disk has stopped answering",
            "see `dmesg` and the state of the volume. The node goes on by itself if the disk does; otherwise stop it, and start it on an empty disk",
        ));
    }
    let damage = node.disk.health().report().damage;
    if let Some(first) = damage.first() {
        problems.push(Problem::new(
            "damaged_files",
            format!("damaged files: {}, such as {first}", damage.len()),
            "a member that has them whole mends them. If none has, wait until the segment expires, or see `kerolox log repair --help`",
        ));
    }
    if let Destination::Shards(shared, _) = node.router.destination()
        && let Some(group) = shared.progress.group()
    {
        problems.extend(shared.log.tier.problems(shared.log.start.get()));
        problems.extend(group.slow_replicas.load().iter().map(|address| slow_replica().of_peer(address)));
    }
    problems
}

fn slow_replica() -> Problem {
    Problem::new(
        "slow_replica",
        "it keeps commits waiting, so it stays out of the in-sync set while there are enough other copies",
        "check its link to the primary, and its disk. It joins again by itself once it keeps up",
    )
}
