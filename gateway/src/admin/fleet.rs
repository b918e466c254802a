//! The fleet's membership.

use axum::{Json, extract::State};

use super::{
    ErrorBody, Shared,
    error::Error,
    params::{NoParams, Path, Query},
};
use crate::fleet::Roll;

/// List the fleet's members
#[utoipa::path(get, path = "/v1/fleet", tag = "fleet", responses((status = 200, body = Roll),
    (status = 503, body = ErrorBody, description = "The store is away")))]
pub(super) async fn roll(State(context): Shared) -> Result<Json<Roll>, Error> {
    Ok(Json(context.host.operator.roll().await?))
}

/// Forget a member that vanished without leaving
///
/// Verdicts no longer wait for it, so be sure that it has stopped. One that is present is refused,
/// unless its session expires meanwhile.
#[utoipa::path(delete, path = "/v1/fleet/members/{name}", tag = "fleet",
    params(("name" = String, Path)), responses((status = 200, body = Roll)))]
pub(super) async fn forget(
    State(context): Shared,
    Path(name): Path<String>,
    _: Query<NoParams>,
) -> Result<Json<Roll>, Error> {
    if !context.host.operator.forget(&name).await? {
        return Err(Error::not_found(format!("the fleet has no member {name}")));
    }
    roll(State(context)).await
}
