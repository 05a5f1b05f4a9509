//! Finds the primaries that a change is for, and sends it to each. It keeps a change from reaching a cluster that
//! nobody named.

use super::cluster::{Primary, primary};
use super::{Cluster, Error, Finish, Response, Result, no_fields};
use crate::model::ClusterInfo;
use crate::wire::request;

impl Cluster {
    /// The name and address of each primary in the scope. Fails if there is none.
    pub async fn primaries(&self) -> Result<Vec<Primary>> {
        self.primaries_among(&self.cluster_info().await?)
    }

    /// Call before any change. Fails if several clusters are in sight and the scope names nothing, or if it names
    /// what is not there. Returns the [primaries](Cluster::primaries).
    pub async fn check_change(&self) -> Result<Vec<Primary>> {
        let info = self.cluster_info().await?;
        let primaries = self.primaries_among(&info)?;
        if self.scope().is_everything() {
            let mut clusters = clusters_in_words(&info);
            // While the name server's own cluster has no primary, only the other clusters are listed.
            let own = self.own_groups().await;
            if !own.is_empty() && own.iter().all(|group| !info.broker_addr_table.contains_key(group)) {
                clusters.push(format!("its own, which has no primary ({})", own.join(", ")));
            }
            if clusters.len() > 1 {
                return Err(Error::SeveralClusters(clusters.join("; ")));
            }
        }
        Ok(primaries)
    }

    /// The broker groups in the scope that have no primary. They are in no route, but may well have any topic. Only
    /// a Kerolox cluster's own name servers know of them.
    pub async fn absent_brokers(&self) -> Vec<String> {
        let mut groups = self.own_groups().await;
        if groups.is_empty() {
            return groups;
        }
        let listed = self.cluster_info().await.unwrap_or_default().broker_addr_table;
        let own_cluster = groups.iter().find_map(|group| listed.get(group)).map(|broker| &broker.cluster);
        if self.scope().cluster.is_some() && self.scope().cluster.as_ref() != own_cluster {
            return Vec::new();
        }
        groups
            .retain(|group| self.scope().covers_name(group) && listed.get(group).and_then(primary).is_none());
        groups
    }

    /// Fails if the scope leaves out all that the name server's own controller manages.
    pub async fn check_controller(&self) -> Result<()> {
        if self.scope().is_everything() {
            return Ok(());
        }
        let (status, listed) = (self.status().await?, self.cluster_info().await?.broker_addr_table);
        let own_cluster =
            status.groups.iter().find_map(|group| listed.get(&group.broker)).map(|it| &it.cluster);
        let is_cluster_meant = match (&self.scope().cluster, own_cluster) {
            (None, _) => true,
            (Some(named), Some(own)) => named == own,
            // With no primary its name is not listed, so all we can tell is whether another cluster was named.
            (Some(named), None) => listed.values().all(|broker| broker.cluster != *named),
        };
        let is_broker_meant = self.scope().broker.is_none()
            || status.groups.iter().any(|it| self.scope().covers_name(&it.broker));
        if is_cluster_meant && is_broker_meant {
            return Ok(());
        }
        Err(Error::Invalid(format!("this name server's controller does not manage {}", self.scope())))
    }

    /// Tries every broker, whatever becomes of the others, and returns their names and answers. A broker group in the
    /// scope that has no primary counts as failed.
    pub async fn call_each(
        &self,
        brokers: Vec<Primary>,
        code: i32,
        finish: impl Finish + Copy,
    ) -> Result<Vec<(String, Response)>> {
        let mut absent = self.absent_brokers().await;
        absent.retain(|group| brokers.iter().all(|(name, _)| name != group));
        self.call_these(brokers, absent, code, finish).await
    }

    /// Tries each of `brokers`. The broker groups in `absent` count as failed.
    pub async fn call_these(
        &self,
        brokers: Vec<Primary>,
        absent: Vec<String>,
        code: i32,
        finish: impl Finish + Copy,
    ) -> Result<Vec<(String, Response)>> {
        let (mut done, mut failed) = (Vec::new(), Vec::new());
        for (name, address) in brokers {
            match self.call_ok(&address, code, finish).await {
                Ok(response) => done.push((name, response)),
                Err(error) => failed.push((name, error)),
            }
        }
        failed.extend(absent.into_iter().map(|group| (group, Error::NoBroker("it has no primary".into()))));
        if failed.is_empty() {
            return Ok(done);
        } else if done.is_empty() {
            return Err(failed.swap_remove(0).1);
        }
        let failed: Vec<_> = failed.iter().map(|(name, error)| format!("{name} ({error})")).collect();
        Err(Error::Partial { done: names_of(done).join(", "), failed: failed.join(", ") })
    }

    fn primaries_among(&self, info: &ClusterInfo) -> Result<Vec<Primary>> {
        let meant = info.broker_addr_table.values().filter(|broker| self.scope().covers(broker));
        let found: Vec<_> = meant.filter_map(primary).collect();
        if !found.is_empty() {
            Ok(found)
        } else if self.scope().is_everything() || info.broker_addr_table.is_empty() {
            Err(Error::NoBroker("no broker is registered with the name server".into()))
        } else {
            let (scope, listed) = (self.scope(), clusters_in_words(info).join("; "));
            Err(Error::NoBroker(format!("the name server has no primary for {scope}. It lists {listed}")))
        }
    }

    async fn cluster_info(&self) -> Result<ClusterInfo> {
        self.ask_name_server(request::CLUSTER_INFO, no_fields).await?.json()
    }

    /// The broker groups of the name server's own controller. None if it has no controller, or will not tell us.
    async fn own_groups(&self) -> Vec<String> {
        let groups = self.status().await.map(|status| status.groups).unwrap_or_default();
        groups.into_iter().map(|group| group.broker).collect()
    }
}

/// Each cluster's name, followed by the names of its brokers.
fn clusters_in_words(info: &ClusterInfo) -> Vec<String> {
    let clusters = info.cluster_addr_table.iter().filter(|(_, brokers)| !brokers.is_empty());
    clusters
        .map(|(name, brokers)| format!("{name} ({})", Vec::from_iter(brokers.clone()).join(", ")))
        .collect()
}

pub fn names_of(responses: Vec<(String, Response)>) -> Vec<String> {
    responses.into_iter().map(|(name, _)| name).collect()
}
