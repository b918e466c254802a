//! Which handler serves which path, and the OpenAPI document that follows from it.

use std::sync::Arc;

use axum::{Json, Router, middleware::from_fn_with_state, routing::get};
use http::{Method, StatusCode, Uri};
use utoipa::{
    OpenApi,
    openapi::{
        self, Content, Ref, RefOr, ResponseBuilder,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Accepted, Context, ErrorBody, commands, error::Error, fleet, guard, page, queries, succession,
};
use crate::drain::Verdict;

#[derive(OpenApi)]
#[openapi(security(("token" = [])), components(schemas(Accepted, ErrorBody, Verdict)))]
struct Document;

/// Describes the API in OpenAPI 3.1.
pub fn openapi() -> openapi::OpenApi {
    let mut document = OpenApiRouter::with_openapi(Document::openapi())
        .merge(guarded())
        .merge(open())
        .into_openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    (document.components.get_or_insert_default()).add_security_scheme("token", bearer);

    let error = Content::new(Some(Ref::from_schema_name("Error")));
    let refusal = ResponseBuilder::new()
        .description("Refused")
        .content("application/json", error)
        .build();
    for item in document.paths.paths.values_mut() {
        let operations = [
            &mut item.get,
            &mut item.post,
            &mut item.put,
            &mut item.delete,
        ];
        for operation in operations.into_iter().flatten() {
            let responses = &mut operation.responses.responses;
            for response in responses.values_mut() {
                // OpenAPI requires a description, though a plain success needs none.
                if let RefOr::T(response) = response
                    && response.description.is_empty()
                {
                    response.description = "OK".into();
                }
            }
            responses.insert("default".into(), refusal.clone().into());
        }
    }
    document
}

pub(super) fn api(context: &Arc<Context>) -> Router {
    let guarded = Router::from(guarded())
        .route("/v1/openapi.json", get(async || Json(openapi())))
        .route("/v1/{*rest}", axum::routing::any(no_such_path))
        .method_not_allowed_fallback(no_such_method)
        .layer(from_fn_with_state(context.clone(), guard::admit));
    finish(guarded.merge(open()).merge(page::routes()), context)
}

pub(super) fn probes(context: &Arc<Context>) -> Router {
    finish(open().into(), context)
}

fn guarded() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new()
        .routes(routes!(queries::status))
        .routes(routes!(queries::events))
        .routes(routes!(queries::backends))
        .routes(routes!(queries::backend))
        .routes(routes!(fleet::roll))
        .routes(routes!(fleet::forget))
        .routes(routes!(queries::pools))
        .routes(routes!(queries::listeners))
        .routes(routes!(commands::drain_backend))
        .routes(routes!(commands::resume_backend))
        .routes(routes!(commands::join, commands::leave))
        .routes(routes!(commands::drain_listener))
        .routes(routes!(commands::resume_listener))
        .routes(routes!(commands::reload))
        .routes(routes!(commands::upgrade))
}

fn open() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new()
        .routes(routes!(queries::readiness))
        .routes(routes!(queries::live))
        .routes(routes!(queries::metrics))
}

fn finish(router: Router<Arc<Context>>, context: &Arc<Context>) -> Router {
    router
        .layer(from_fn_with_state(context.clone(), succession::relay))
        .fallback(no_such_path)
        .with_state(context.clone())
}

async fn no_such_path(uri: Uri) -> Error {
    Error::not_found(format!("there is nothing at {}", uri.path()))
}

async fn no_such_method(method: Method, uri: Uri) -> Error {
    let cause = format!("{} does not take {method}", uri.path());
    Error::new(StatusCode::METHOD_NOT_ALLOWED, cause)
}
