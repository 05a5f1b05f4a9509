//! What a consumer does with a lease: acknowledges it, changes its time, or gives its message up as a dead letter.
//!
//! Push consumers repeat these for ever, unless they succeed or the handle is said to be invalid. So a lease that can never
//! be found again, as after its topic's deletion, has an invalid handle.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::engine::api::{Handle, LeaseAction, Request, Response, SendBackRequest};
use crate::grpc::bridge::{Outcome, Pending};
use crate::grpc::call::{Call, Handler, group_name, topic_name};
use crate::grpc::client::Local;
use crate::grpc::handles::ReceiptHandle;
use crate::grpc::proto::{
    AckEntry, AckRequest, AckResponse, AckResult, ChangeInvisibleRequest, ChangeInvisibleResponse, Code,
    DeadLetterRequest, Resource, Rpc, Status, StatusResponse, std_duration,
};
use crate::grpc::refusal::{Failure, Result, overall};
use crate::model::{ErrorKind, Name, names};
use crate::state::leases::INVISIBLE_MAX;

/// A message stays hidden for at least this long while its dead letter is stored.
const DEAD_LETTER_WAIT: Duration = Duration::from_secs(30);

/// The group, and the topic that holds the message, which for a retry is not the one that the request names.
#[derive(Clone)]
pub struct Scope {
    pub group: Name,
    pub topic: Name,
}

impl Scope {
    fn of(
        group: &Option<Resource>,
        topic: &Option<Resource>,
        handle: &ReceiptHandle,
        call: &Call,
    ) -> Result<Scope> {
        let group = group_name(group)?;
        let topic: Name =
            if handle.is_retry { names::retry_topic(group).into() } else { topic_name(topic)?.into() };
        call.allow(|account| account.join(group, [&*topic].into_iter()))?;
        Ok(Scope { group: group.into(), topic })
    }

    pub fn submit(
        &self,
        handles: Vec<ReceiptHandle>,
        action: LeaseAction,
        call: &Call,
        local: &Local,
    ) -> Pending {
        let Scope { group, topic } = self.clone();
        call.submit(local, 0, move |dispatcher, from| {
            let lease = |&ReceiptHandle { queue_id, offset, token, .. }: &ReceiptHandle| Handle {
                group: group.clone(),
                topic: &topic,
                queue_id,
                offset,
                token,
            };
            dispatcher.submit(Request::Settle(handles.iter().map(lease).collect(), action), from)
        })
    }

    async fn settle(
        &self,
        handles: Vec<ReceiptHandle>,
        action: LeaseAction,
        call: &Call,
        local: &Local,
    ) -> Result<Outcome> {
        self.submit(handles, action, call, local).await.map_err(as_handle_error)
    }

    async fn forward_unless_here<R: Handler>(
        &self,
        handle: &ReceiptHandle,
        request: &R,
        call: &Call,
        local: &Local,
    ) -> Result<Option<Vec<R::Response>>> {
        call.forward_unless_here(&handle.broker, &self.topic, request, local).await.map_err(as_handle_error)
    }
}

fn as_handle_error(failure: Failure) -> Failure {
    match failure {
        Failure::Engine(error)
            if matches!(error.kind, ErrorKind::StaleHandle | ErrorKind::NoSuchTopic | ErrorKind::Invalid) =>
        {
            Code::InvalidReceiptHandle.because(error.remark)
        }
        Failure::Refused(Code::NotFound, remark) => Code::InvalidReceiptHandle.because(remark),
        other => other,
    }
}

fn is_handle_error(failure: &Failure) -> bool {
    matches!(failure, Failure::Refused(Code::InvalidReceiptHandle, _))
}

impl Handler for AckRequest {
    async fn handle(&self, call: &Arc<Call>, local: &Arc<Local>) -> Result<Vec<AckResponse>> {
        match acknowledge_together(self, call, local).await {
            Err(failure) if self.entries.len() > 1 && is_handle_error(&failure) => {}
            outcome => return outcome,
        }
        // Each entry needs a status of its own. Acknowledging one again does no harm.
        let alone = |entry: &AckEntry| {
            let request = AckRequest {
                group: self.group.clone(),
                topic: self.topic.clone(),
                entries: vec![entry.clone()],
            };
            async move {
                match acknowledge_together(&request, call, local).await {
                    Ok(mut answers) => Ok(answers.swap_remove(0).entries),
                    Err(failure @ Failure::Unserved(_)) => Err(failure),
                    Err(failure) => Ok(request.refuse(failure.into()).entries),
                }
            }
        };
        let mut entries = Vec::new();
        for some in self.entries.chunks(32) {
            for outcome in join_all(some.iter().map(alone)).await {
                entries.extend(outcome?);
            }
        }
        Ok(vec![AckResponse {
            status: Some(overall(entries.iter().flat_map(|entry| &entry.status))),
            entries,
        }])
    }

    fn refuse(&self, status: Status) -> AckResponse {
        same_for_all(self, status)
    }
}

/// Fails as for a bad handle unless all the leases are of one topic on one broker.
async fn acknowledge_together(request: &AckRequest, call: &Call, local: &Local) -> Result<Vec<AckResponse>> {
    let handles: Vec<_> =
        request.entries.iter().map(|it| ReceiptHandle::parse(&it.receipt_handle)).collect::<Result<_>>()?;
    let Some(first) = handles.first() else {
        return Err(Code::BadRequest.because("the request has no entries"));
    };
    let scope = Scope::of(&request.group, &request.topic, first, call)?;
    if handles.iter().any(|other| other.broker != first.broker || other.is_retry != first.is_retry) {
        return Err(Code::InvalidReceiptHandle.because("the handles are of several brokers"));
    }
    if let Some(answers) = scope.forward_unless_here(first, request, call, local).await? {
        return Ok(answers);
    }
    scope.settle(handles, LeaseAction::Acknowledge, call, local).await?;
    Ok(vec![same_for_all(request, Status::ok())])
}

fn same_for_all(request: &AckRequest, status: Status) -> AckResponse {
    // The remark is repeated only for a single entry, since there can be thousands.
    let each = if request.entries.len() == 1 {
        status.clone()
    } else {
        Status { code: status.code, message: String::new() }
    };
    let entry = |AckEntry { message_id, receipt_handle }| AckResult {
        message_id,
        receipt_handle,
        status: Some(each.clone()),
    };
    AckResponse { entries: request.entries.iter().cloned().map(entry).collect(), status: Some(status) }
}

impl Handler for ChangeInvisibleRequest {
    const IS_REPEATABLE: bool = false;

    async fn handle(&self, call: &Arc<Call>, local: &Arc<Local>) -> Result<Vec<ChangeInvisibleResponse>> {
        let handle = ReceiptHandle::parse(&self.receipt_handle)?;
        let scope = Scope::of(&self.group, &self.topic, &handle, call)?;
        // Python leaves out a duration of 0.
        let invisible = std_duration(self.invisible_duration.or(Some(Default::default())));
        let Some(invisible) = invisible.filter(|&time| time <= INVISIBLE_MAX) else {
            return Err(Code::IllegalInvisibleTime.because("a message can be invisible for 0 to 12 hours"));
        };
        if let Some(answers) = scope.forward_unless_here(&handle, self, call, local).await? {
            return Ok(answers);
        }
        let action = LeaseAction::Hide { invisible, is_suspension: self.suspend };
        let Outcome::Response(Response::Hidden(grant), _) =
            scope.settle(vec![handle.clone()], action, call, local).await?
        else {
            unreachable!("a hidden lease gets a new token")
        };
        let receipt_handle = ReceiptHandle { token: grant.token, ..handle }.to_string();
        Ok(vec![ChangeInvisibleResponse { status: Some(Status::ok()), receipt_handle }])
    }

    /// The SDKs adopt the handle in any answer.
    fn refuse(&self, status: Status) -> ChangeInvisibleResponse {
        ChangeInvisibleResponse { status: Some(status), receipt_handle: self.receipt_handle.clone() }
    }
}

impl Handler for DeadLetterRequest {
    async fn handle(&self, call: &Arc<Call>, local: &Arc<Local>) -> Result<Vec<StatusResponse>> {
        let handle = ReceiptHandle::parse(&self.receipt_handle)?;
        let scope = Scope::of(&self.group, &self.topic, &handle, call)?;
        let outcome = match scope.forward_unless_here(&handle, self, call, local).await {
            Ok(Some(answers)) => return Ok(answers),
            // It goes on if the client gives up, so that the client's next try finds it done.
            Ok(None) => tokio::spawn(give_up(scope, handle, call.clone(), local.clone()))
                .await
                .expect("it does not panic"),
            Err(failure) => Err(failure),
        };
        match outcome {
            Err(failure) if !is_handle_error(&failure) => Err(failure),
            // If the lease has ended, the message is no longer this client's to worry about. Any other answer would
            // make it ask again for ever, and hold up the rest of its batch.
            _ => Ok(vec![Self::answer(Status::ok())]),
        }
    }
}

/// The first step proves that the handle is current, and the message is acknowledged only once its copy is stored.
async fn give_up(scope: Scope, handle: ReceiptHandle, call: Arc<Call>, local: Arc<Local>) -> Result<()> {
    scope.settle(vec![handle.clone()], LeaseAction::Extend(DEAD_LETTER_WAIT), &call, &local).await?;
    let (group, position) = (scope.group.clone(), handle.position);
    // If retention has dropped the message, there is nothing left to copy.
    if position >= local.shared().log.retained_from() {
        let copied = call.ask(&local, move |dispatcher, from| {
            let request = SendBackRequest {
                position,
                group: group.clone(),
                level: -1,
                retries_max: None,
                message_id: None,
            };
            dispatcher.submit(Request::SendBack(request), from)
        });
        copied.await?;
    }
    scope.settle(vec![handle], LeaseAction::Acknowledge, &call, &local).await.map(drop)
}
