//! The name server's tables.
//!
//! All four are one immutable value behind one pointer. A change builds the next value and swaps the pointer, so
//! a lookup never sees half a registration, and takes no lock.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use imbl::{OrdMap, OrdSet};

use crate::wire::Refusal;
use crate::wire::route::{BrokerData, ClusterInfo, PRIMARY_ID, QueueData, Queues, Route};

const ADDRESSES_MAX: usize = 1024;

type Name = Arc<str>;

/// The broker in this process. Its routes follow its log, so no request can change them.
#[derive(Clone, Debug)]
pub struct LocalBroker {
    pub cluster: String,
    pub name: String,
    /// `HOST:PORT`. A wildcard host stands for the address on which each client reached us.
    pub address: String,
}

/// A broker's claim, good until `expires` or until its connection closes.
#[derive(Clone, Debug)]
pub struct Registration {
    pub cluster: String,
    pub name: String,
    pub id: u64,
    pub address: String,
    /// These are added or updated. Topics that it leaves out stay.
    pub topics: Vec<(String, Queues)>,
    pub connection: u64,
    pub expires: Instant,
}

#[derive(Clone, Debug)]
struct Liveness {
    broker: Name,
    connection: u64,
    expires: Instant,
}

#[derive(Clone, Debug, Default)]
pub struct Tables {
    /// By topic and broker name.
    topics: OrdMap<(Name, Name), Queues>,
    brokers: OrdMap<Name, BrokerData>,
    clusters: OrdSet<(Name, Name)>,
    /// By address. The local broker has no entry: it lives as long as the tables.
    live: OrdMap<String, Liveness>,
}

pub struct Routes {
    tables: ArcSwap<Tables>,
    local: LocalBroker,
    entries_max: usize,
}

impl Routes {
    pub fn new(local: LocalBroker, entries_max: usize) -> Routes {
        let mut tables = Tables::default();
        tables.add_address(&local.cluster, &local.name, PRIMARY_ID, &local.address);
        Routes { tables: ArcSwap::from_pointee(tables), local, entries_max }
    }

    pub fn local(&self) -> &LocalBroker {
        &self.local
    }

    pub fn tables(&self) -> Arc<Tables> {
        self.tables.load_full()
    }

    /// Sets or removes topics of the local broker.
    pub fn update_local(&self, topics: &[(Name, Option<Queues>)]) {
        let broker = Name::from(&*self.local.name);
        self.change(|tables| {
            for (topic, queues) in topics {
                let key = (topic.clone(), broker.clone());
                match queues {
                    Some(queues) => tables.topics.insert(key, *queues),
                    None => tables.topics.remove(&key),
                };
            }
        });
    }

    pub fn register(&self, registration: &Registration) -> Result<(), Refusal> {
        let Registration { cluster, name, id, address, topics, connection, expires } = registration;
        match (*name == self.local.name, *address == self.local.address) {
            (false, false) => {}
            (true, true) => return Ok(()),
            _ => {
                return Err(Refusal::system(format!(
                    "{name} at {address} clashes with this name server's own broker"
                )));
            }
        }
        let broker = Name::from(&**name);
        let mut is_over_limit = false;
        self.tables.rcu(|before| {
            let mut tables = Tables::clone(before);
            if tables.live.get(address).is_some_and(|old| old.broker != broker) {
                tables.remove_address(address);
            }
            tables.add_address(cluster, name, *id, address);
            let liveness = Liveness { broker: broker.clone(), connection: *connection, expires: *expires };
            tables.live.insert(address.clone(), liveness);
            for (topic, queues) in topics.iter().filter(|_| *id == PRIMARY_ID) {
                tables.topics.insert((Name::from(&**topic), broker.clone()), *queues);
            }
            is_over_limit = tables.live.len() > ADDRESSES_MAX
                || tables.topics.len() > self.entries_max.max(before.topics.len());
            if is_over_limit { before.clone() } else { Arc::new(tables) }
        });
        if is_over_limit {
            let limits = format!("{ADDRESSES_MAX} broker addresses and {} routes", self.entries_max);
            return Err(Refusal::system(format!("the name server is at its limit of {limits}")));
        }
        Ok(())
    }

    pub fn unregister(&self, address: &str) {
        self.change(|tables| tables.remove_address(address));
    }

    pub fn drop_connection(&self, connection: u64) {
        self.drop_where(|liveness| liveness.connection == connection);
    }

    pub fn expire(&self, now: Instant) {
        self.drop_where(|liveness| liveness.expires <= now);
    }

    /// Forgets a topic of the registered brokers, or of those in one cluster.
    pub fn delete_topic(&self, topic: &str, cluster: Option<&str>) {
        self.change(|tables| {
            let is_meant = |broker: &Name| {
                **broker != self.local.name
                    && cluster.is_none_or(|cluster| tables.brokers[broker].cluster == cluster)
            };
            let brokers: Vec<_> =
                tables.offers(topic).map(|(broker, _)| broker.clone()).filter(is_meant).collect();
            for broker in brokers {
                tables.topics.remove(&(topic.into(), broker));
            }
        });
    }

    /// `reached_on` is our end of the asking client's connection.
    pub fn route(&self, topic: &str, reached_on: IpAddr) -> Option<Route> {
        let tables = self.tables.load();
        let mut route = Route::default();
        for (broker, queues) in tables.offers(topic) {
            route.broker_datas.push(self.as_seen_from(&tables.brokers[broker], reached_on));
            route.queue_datas.push(QueueData { broker_name: broker.to_string(), queues });
        }
        (!route.queue_datas.is_empty()).then_some(route)
    }

    pub fn cluster_info(&self, reached_on: IpAddr) -> ClusterInfo {
        let tables = self.tables.load();
        let mut info = ClusterInfo::default();
        for (cluster, broker) in &tables.clusters {
            info.cluster_addr_table.entry(cluster.to_string()).or_default().insert(broker.to_string());
            info.broker_addr_table
                .insert(broker.to_string(), self.as_seen_from(&tables.brokers[broker], reached_on));
        }
        info
    }

    fn as_seen_from(&self, broker: &BrokerData, reached_on: IpAddr) -> BrokerData {
        let mut broker = broker.clone();
        if broker.broker_name == self.local.name
            && let Ok(listener) = self.local.address.parse::<SocketAddr>()
            && listener.ip().is_unspecified()
        {
            broker.broker_addrs.insert(PRIMARY_ID, SocketAddr::new(reached_on, listener.port()).to_string());
        }
        broker
    }

    fn drop_where(&self, is_gone: impl Fn(&Liveness) -> bool) {
        if self.tables.load().live.values().any(&is_gone) {
            self.change(|tables| {
                let live = tables.live.clone();
                live.iter()
                    .filter(|(_, live)| is_gone(live))
                    .for_each(|(address, _)| tables.remove_address(address));
            });
        }
    }

    /// `edit` runs again if another change got in first.
    fn change(&self, edit: impl Fn(&mut Tables)) {
        self.tables.rcu(|before| {
            let mut tables = Tables::clone(before);
            edit(&mut tables);
            tables
        });
    }
}

impl Tables {
    /// Every topic and broker name, sorted.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &str, Queues)> {
        self.topics.iter().map(|((topic, broker), queues)| (&**topic, &**broker, *queues))
    }

    /// The address of a broker's primary.
    pub fn primary(&self, broker: &str) -> Option<&str> {
        self.brokers.get(broker)?.broker_addrs.get(&PRIMARY_ID).map(String::as_str)
    }

    fn offers<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = (&'a Name, Queues)> {
        let from_here = self.topics.range((Name::from(topic), Name::default())..);
        from_here
            .take_while(move |((name, _), _)| **name == *topic)
            .map(|((_, broker), queues)| (broker, *queues))
    }

    fn add_address(&mut self, cluster: &str, name: &str, id: u64, address: &str) {
        let mut broker_addrs = BTreeMap::new();
        if let Some(old) = self.brokers.remove(name) {
            self.clusters.remove(&(old.cluster.into(), name.into()));
            broker_addrs = old.broker_addrs;
        }
        broker_addrs.retain(|_, other| other != address);
        if let Some(replaced) = broker_addrs.insert(id, address.to_owned()) {
            self.live.remove(&replaced);
        }
        self.clusters.insert((cluster.into(), name.into()));
        self.brokers.insert(
            name.into(),
            BrokerData { broker_addrs, broker_name: name.into(), cluster: cluster.into() },
        );
    }

    fn remove_address(&mut self, address: &str) {
        let Some(Liveness { broker: name, .. }) = self.live.remove(address) else { return };
        let broker = &mut self.brokers[&name];
        broker.broker_addrs.retain(|_, other| other != address);
        if broker.broker_addrs.is_empty() {
            self.clusters.remove(&(Name::from(&*broker.cluster), name.clone()));
            self.brokers.remove(&name);
            for key in self.topics.clone().keys().filter(|(_, broker)| *broker == name) {
                self.topics.remove(key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(127, 0, 0, 9));
    const TOPICS: usize = 20;

    fn routes() -> Routes {
        Routes::new(
            LocalBroker { cluster: "c".into(), name: "local".into(), address: "0.0.0.0:7".into() },
            100,
        )
    }

    fn queues(count: u32) -> Queues {
        Queues { perm: 6, read_queue_nums: count, topic_sys_flag: 0, write_queue_nums: count }
    }

    /// Every part of it names the generation, so that a mixture of two shows.
    fn registration(broker: u64, generation: u32) -> Registration {
        Registration {
            cluster: format!("cluster-{generation}"),
            name: format!("broker-{broker}"),
            id: PRIMARY_ID,
            address: format!("host-{broker}:{generation}"),
            topics: (0..TOPICS).map(|topic| (format!("t{topic}"), queues(generation))).collect(),
            connection: broker,
            expires: Instant::now() + Duration::from_secs(120),
        }
    }

    fn assert_whole(tables: &Tables) {
        assert_eq!(tables.topics.len(), TOPICS * tables.live.len());
        assert_eq!(
            (tables.brokers.len(), tables.clusters.len()),
            (tables.live.len() + 1, tables.live.len() + 1)
        );
        for (_, broker, queues) in tables.entries() {
            let (generation, address) = (queues.read_queue_nums, tables.primary(broker).unwrap());
            assert!(address.ends_with(&format!(":{generation}")), "{address} with queues of {generation}");
            assert!(tables.clusters.contains(&(format!("cluster-{generation}").into(), broker.into())));
            assert_eq!(&*tables.live[address].broker, broker);
        }
    }

    #[test]
    fn lookups_never_see_half_of_a_concurrent_registration() {
        let (routes, writing) = (&routes(), &AtomicUsize::new(3));
        std::thread::scope(|scope| {
            for broker in 0..3 {
                scope.spawn(move || {
                    for generation in 1..=500 {
                        if generation % 7 == 0 {
                            routes.drop_connection(broker);
                        }
                        routes.register(&registration(broker, generation)).unwrap();
                    }
                    writing.fetch_sub(1, Ordering::SeqCst);
                });
            }
            for _ in 0..2 {
                scope.spawn(|| {
                    while writing.load(Ordering::SeqCst) > 0 {
                        assert_whole(&routes.tables());
                        let route = routes.route("t7", HERE).unwrap_or_default();
                        for (broker, data) in route.broker_datas.iter().zip(&route.queue_datas) {
                            assert_eq!(broker.cluster, format!("cluster-{}", data.queues.read_queue_nums));
                        }
                    }
                });
            }
        });
        let counts: Vec<_> = routes.tables().entries().map(|(_, _, queues)| queues.read_queue_nums).collect();
        assert_eq!(counts, [500; 3 * TOPICS], "no registration was lost to another");
    }

    #[test]
    fn a_lookup_waits_neither_for_another_nor_for_a_change_under_way() {
        let routes = routes();
        routes.register(&registration(1, 4)).unwrap();
        let unfinished_lookup = routes.tables.load();
        routes.change(|tables| {
            tables.remove_address("host-1:4");
            let seen = std::thread::scope(|scope| scope.spawn(|| routes.route("t0", HERE)).join().unwrap());
            assert_eq!(seen.unwrap().queue_datas[0].queues, queues(4));
        });
        assert_eq!(routes.route("t0", HERE), None);
        assert_whole(&unfinished_lookup);
    }

    #[test]
    fn a_silent_broker_expires_and_the_local_one_stays() {
        let routes = routes();
        routes.update_local(&[("t0".into(), Some(queues(2)))]);
        routes.register(&registration(1, 4)).unwrap();
        routes.expire(Instant::now());
        assert_eq!(routes.route("t0", HERE).unwrap().broker_datas.len(), 2);
        routes.expire(Instant::now() + Duration::from_secs(121));
        routes.delete_topic("t0", None);
        let brokers = routes.route("t0", HERE).unwrap().broker_datas;
        assert_eq!(
            brokers.iter().map(|broker| &*broker.broker_addrs[&0]).collect::<Vec<_>>(),
            ["127.0.0.9:7"]
        );
    }

    #[test]
    fn a_registration_past_the_limit_changes_nothing() {
        let routes = routes();
        (0..5).for_each(|broker| routes.register(&registration(broker, 1)).unwrap());
        assert!(routes.register(&registration(5, 1)).unwrap_err().remark.contains("100 routes"));
        assert_eq!(routes.tables().live.len(), 5);
        assert_whole(&routes.tables());
    }
}
