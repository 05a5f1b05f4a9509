//! Divides a topic's queues among a group's members, as Java's default `AllocateMessageQueueAveragely` does.
//!
//! Each member works out its own assignment, so all must come to the same result from the same route and member list.

use std::cmp::Ordering;

use crate::model::Route;
use crate::model::queue::PERM_READ;

/// This member's queues, as broker names and ids: a run of the sorted queues, by its rank among the sorted members.
///
/// The queues of a broker without a primary are assigned too, as in Java.
pub fn allocate<'a>(route: &'a Route, members: &[String], client_id: &str) -> Vec<(&'a str, u32)> {
    if !members.iter().any(|it| it == client_id) {
        return Vec::new();
    }
    let mut brokers: Vec<_> = route.queue_datas.iter().filter(|it| it.queues.perm & PERM_READ != 0).collect();
    brokers.sort_by(|a, b| java_order(&a.broker_name, &b.broker_name));
    let count: usize = brokers.iter().map(|broker| broker.queues.read_queue_nums as usize).sum();
    let rank = members.iter().filter(|it| java_order(it, client_id).is_lt()).count();
    let (each, extra) = (count / members.len(), count % members.len());
    let queues =
        brokers.into_iter().flat_map(|it| (0..it.queues.read_queue_nums).map(|id| (&*it.broker_name, id)));
    queues.skip(rank * each + rank.min(extra)).take(each + usize::from(rank < extra)).collect()
}

fn java_order(a: &str, b: &str) -> Ordering {
    a.encode_utf16().cmp(b.encode_utf16())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::queue::Queues;
    use crate::model::route::QueueData;

    fn route(brokers: &[(&str, u8, u32)]) -> Route {
        let data = |&(name, perm, read_queue_nums): &(&str, u8, u32)| QueueData {
            broker_name: name.to_owned(),
            queues: Queues { perm, read_queue_nums, topic_sys_flag: 0, write_queue_nums: 1 },
        };
        Route { queue_datas: brokers.iter().map(data).collect(), ..Route::default() }
    }

    #[test]
    fn the_first_members_get_the_longer_runs() {
        let route = route(&[("b", 6, 2), ("write-only", 2, 9), ("a", 4, 3)]);
        let members = ["m9", "m10", "m2"].map(String::from);
        assert_eq!(allocate(&route, &members, "m10"), [("a", 0), ("a", 1)]);
        assert_eq!(allocate(&route, &members, "m2"), [("a", 2), ("b", 0)]);
        assert_eq!(allocate(&route, &members, "m9"), [("b", 1)]);
        assert_eq!(allocate(&route, &members, "stranger"), []);
    }

    #[test]
    fn members_are_ranked_by_utf16_and_the_last_may_get_nothing() {
        let (route, members) = (route(&[("a", 6, 1)]), ["\u{FF21}", "\u{1F600}"].map(String::from));
        assert_eq!(allocate(&route, &members, "\u{1F600}"), [("a", 0)]);
        assert_eq!(allocate(&route, &members, "\u{FF21}"), []);
    }
}
