import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Gets each argument with one client, and prints the statuses and bodies. */
public class Fetch {
    public static void main(String[] addresses) throws Exception {
        var client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        for (var address : addresses) {
            var request = HttpRequest.newBuilder(URI.create(address)).build();
            var response = client.send(request, HttpResponse.BodyHandlers.ofString());
            System.out.print(response.statusCode() + " " + response.body());
        }
    }
}
