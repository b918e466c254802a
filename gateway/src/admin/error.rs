//! Refusals, as JSON that names the cause.

use axum::{
    Json,
    extract::rejection::{PathRejection, QueryRejection},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::control;

/// Why a request was refused, or did not finish.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorBody {
    pub error: String,
}

/// Marks the response to a request that this process could no longer carry out.
#[derive(Clone)]
pub(super) struct Unserved;

pub(super) enum Error {
    Refused(StatusCode, String),
    /// This process was replaced first.
    Gone,
}

impl Error {
    pub(super) fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self::Refused(status, cause.to_string())
    }

    pub(super) fn invalid(cause: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub(super) fn not_found(cause: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, cause)
    }
}

impl From<control::Error> for Error {
    fn from(error: control::Error) -> Self {
        use control::Error::*;
        let status = match error {
            UnknownSubject(_) | UnknownPool(_) | NotAMember { .. } => StatusCode::NOT_FOUND,
            Invalid(_) => StatusCode::BAD_REQUEST,
            BelowMinimum(_) => StatusCode::CONFLICT,
            NotReady { .. } => StatusCode::GATEWAY_TIMEOUT,
            Store(_) => StatusCode::SERVICE_UNAVAILABLE,
            Gone => return Self::Gone,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<PathRejection> for Error {
    fn from(rejection: PathRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<QueryRejection> for Error {
    fn from(rejection: QueryRejection) -> Self {
        let text = rejection.body_text();
        let cause = text.split_once(": ").map_or(&*text, |(_, cause)| cause);
        Self::invalid(format!("bad query: {cause}"))
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        match self {
            Self::Refused(status, error) => (status, Json(ErrorBody { error })).into_response(),
            Self::Gone => {
                let refusal = Self::new(StatusCode::SERVICE_UNAVAILABLE, control::Error::Gone);
                (axum::Extension(Unserved), refusal).into_response()
            }
        }
    }
}
